#include "carrier/checkpoint/save.h"

#include <fmt/core.h>

#include <filesystem>
#include <map>

#include "carrier/checkpoint/manifest.h"
#include "carrier/folder/output_folder.h"
#include "runtime/io/checksum.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/uncached_stream.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;

// A file has one tensor of each name, while a server may have pieces of several mp shards.
std::vector<std::vector<Holding>> sort_into_files(const std::vector<Holding>& holdings) {
  std::vector<std::vector<Holding>> files;
  std::map<std::string, size_t> pieces;  // so far, by tensor
  for (const Holding& holding : holdings) {
    const size_t file = pieces[tensor_name(holding.parameter, holding.slot)]++;
    if (file == files.size()) files.emplace_back();
    files[file].push_back(holding);
  }
  return files;
}

checkpoint::File write_file(const Site& site, int64_t step, int number,
                            const std::vector<Holding>& holdings, const ChunkView& view) {
  checkpoint::File file;
  file.set_name(fmt::format("rank-{:05}{}.safetensors", site.rank(),
                            number > 0 ? fmt::format("-{}", number) : ""));
  std::vector<SafetensorsWriter::Entry> entries;
  entries.reserve(holdings.size());
  for (const Holding& holding : holdings) {
    entries.push_back({tensor_name(holding.parameter, holding.slot),
                       {DType::kF32, {holding.placement.elements}}});
  }
  SafetensorsWriter writer(fs::path(site.folder.stage(step)) / file.name(), entries);
  UncachedStream stream(writer.file(), writer.offset_of(0));
  for (const Holding& holding : holdings) {
    Checksum checksum;
    const int64_t elements = holding.placement.elements;
    for (int64_t first = 0; first < elements; first += kSavedChunkElements) {
      site.meeting.working();
      const std::span<const float> chunk(holding.values + first,
                                         std::min(kSavedChunkElements, elements - first));
      const std::span bytes = std::as_bytes(view(holding, chunk));
      checksum.add(bytes);
      stream.append(bytes);
    }
    checkpoint::Piece& piece = *file.add_pieces();
    piece.set_parameter(holding.parameter);
    piece.set_slot(holding.slot);
    set_placement(piece, holding.placement);
    piece.set_checksum(checksum.digits());
  }
  stream.flush();
  writer.publish();
  return file;
}

// Returns the first rank's trouble with its disk, if any had some.
std::string all_try(Meeting& meeting, const std::function<void()>& work) {
  std::string trouble;
  try {
    work();
  } catch (const RunError& error) {
    meeting.working();
    trouble = error.what();
  }
  return meeting.first_complaint(trouble);
}

std::string write_and_publish(Site& site, checkpoint::Manifest manifest,
                              std::vector<Holding> holdings, OpSnapshot ops,
                              const ChunkView& view) {
  Meeting& meeting = site.meeting;
  const int64_t step = manifest.step();
  checkpoint::Manifest own;  // only its files and its ops
  std::string trouble = all_try(meeting, [&] {
    ops.add_to(own, holdings);
    for (const std::vector<Holding>& pieces : sort_into_files(holdings)) {
      checkpoint::File file = write_file(site, step, own.files_size(), pieces, view);
      *own.add_files() = std::move(file);
    }
  });
  if (!trouble.empty()) return trouble;

  for (const std::string& files : meeting.gather(own.SerializeAsString())) {
    manifest.MergeFromString(files);
  }
  for (int rank = 0; rank < std::ssize(site.keepers); ++rank) {
    if (site.is_keeper(rank)) manifest.set_folders(manifest.folders() + 1);
  }
  std::string text = site.rank() == 0 ? manifest_text(std::move(manifest)) : "";
  text = meeting.scatter([&](int rank) { return site.is_keeper(rank) ? text : ""; });

  // Rank 0's folder says which checkpoints there are, so it comes last.
  trouble = all_try(meeting, [&] {
    if (site.rank() != 0 && site.is_keeper(site.rank())) site.folder.publish(step, text);
  });
  if (!trouble.empty()) return trouble;
  return all_try(meeting, [&] {
    if (site.rank() != 0) return;
    // A resumed run never writes these steps' lines again.
    sync_path(fs::path(site.folder.path()).parent_path() / kMetricsFile);
    site.folder.publish(step, text);
  });
}

}  // namespace

std::string save_checkpoint(Site& site, checkpoint::Manifest manifest,
                            const std::vector<Holding>& holdings, OpSnapshot ops,
                            const ChunkView& view, int keep) {
  std::string trouble =
      write_and_publish(site, std::move(manifest), holdings, std::move(ops), view);
  if (site.is_keeper(site.rank())) {
    site.folder.sweep();
    if (trouble.empty()) site.folder.prune(keep);
  }
  site.meeting.barrier();  // no rank may stage a file while its keeper sweeps
  return trouble;
}

}  // namespace sortie
