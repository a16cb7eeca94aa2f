// What a checkpoint keeps of the job's data files, so as to know them again at any path.
#pragma once

#include <string>

#include "carrier/job/data_watch.h"
#include "sortie/checkpoint.pb.h"

namespace sortie {

// With the checksums that are known by now.
void record_data_files(const DataWatch& watch, checkpoint::Manifest& manifest);

// Names the first of `files` that is not as recorded; empty if all are. Reads those that it must.
std::string difference_in_files(
    const google::protobuf::RepeatedPtrField<checkpoint::DataFile>& recorded,
    const DataWatch::Files& files);

}  // namespace sortie
