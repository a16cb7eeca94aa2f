// A job's own prompts, from their share among the replicas to the lines that rank 0 prints.
#pragma once

#include <vector>

#include "carrier/session/setup.h"
#include "graph/models/generation.h"
#include "runtime/exec/prompts.h"

namespace sortie {

Prompt make_prompt(const Decoding& decoding, int64_t number, std::vector<int64_t> ids,
                   int64_t max_new_tokens);

// Throws InputError if the job generates, and has none.
void check_prompts(const Job& job);

// run_rank() for a job that generates. Rank 0 prints the continuations on standard output.
void answer_prompts(const PreparedJob& prepared, const CarrierSetup& setup);

}  // namespace sortie
