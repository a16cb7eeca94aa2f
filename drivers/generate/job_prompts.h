// A job's own prompts, from their share among the replicas to the lines that rank 0 prints.
#pragma once

#include <vector>

#include "carrier/session/carrier.h"
#include "graph/models/generation.h"
#include "runtime/exec/prompts.h"

namespace sortie {

Prompt make_prompt(const Decoding& decoding, int64_t number, std::vector<int64_t> ids,
                   int64_t max_new_tokens);

// run_rank() for a job that generates. Rank 0 prints the continuations on standard output.
void answer_prompts(const PreparedJob& prepared, const CarrierSetup& setup);

}  // namespace sortie
