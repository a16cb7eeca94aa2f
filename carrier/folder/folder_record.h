// Which files of an output folder Sortie wrote, and whether the folder's run has finished.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "sortie/folder_record.pb.h"

namespace sortie {

inline constexpr std::string_view kRecordFile = ".sortie-record.json";
// Tells a job.pbtxt that may be deleted from one that a person wrote.
inline constexpr std::string_view kJobMark = "# Written by Sortie";

bool has_job_mark(const std::string& path);
// The job of the folder's last run. Absent unless Sortie wrote it.
std::optional<Job> stored_job(const std::string& folder);

// Release 0.1 kept no record, so for its folders the files follow from their job. Throws InputError
// if the record is damaged.
record::Folder read_record(const std::string& folder);
void write_record(const std::string& folder, record::Folder record);

std::string digest_of_file(const std::string& path);
// Whether the file is there, and as Sortie wrote it.
bool is_as_written(const record::Folder& record, const std::string& folder,
                   const std::string& name);

}  // namespace sortie
