// A small word model, for the tests of sparse parameters and of averaging.
#pragma once

#include <string>

#include "tests/support/jobs.h"

namespace sortie {

class TableTest : public JobTest {
 protected:
  // Two tasks look words up in one table. Ids repeat within a batch, most rows rest for many steps,
  // some for ever, and an epoch ends in a batch of one row.
  Job words(const std::string& optimizer, const std::string& split = "") {
    Job made = job(R"(program {
        input { name: 'a' dtype: I64 shape: [-1, 3] } input { name: 'b' dtype: I32 shape: [-1, 3] }
        input { name: 'y' dtype: I64 shape: -1 }
        param { name: 'table' shape: [70, 6] sparse: true )" +
                       split + R"( }
        param { name: 'w' shape: [5, 18] }
        task { name: 'first' op { type: 'embedding' inputs: ['a', 'table'] outputs: 'e'
                                  attr { name: 'padding_index' i: 2 } }
                             op { type: 'relu' inputs: 'e' outputs: 'h' } }
        task { name: 'last' op { type: 'embedding' inputs: ['b', 'table'] outputs: 'f' }
                            op { type: 'add' inputs: ['h', 'f'] outputs: 'sum' }
                            op { type: 'flatten' inputs: 'sum' outputs: 'flat' }
                            op { type: 'linear' inputs: ['flat', 'w'] outputs: 'logits' }
                            op { type: 'cross_entropy' inputs: ['logits', 'y'] outputs: 'loss' } }
        loss: 'loss' }
        data { batch_size: 4 } validation { every: 3 } steps: 11 optimizer { )" +
                       optimizer + " }",
                   examples(21, 1));
    made.mutable_validation()->add_path(file(examples(6, 10)));
    return made;
  }

  static Job dense(Job job) {
    for (Param& param : *job.mutable_program()->mutable_param()) param.clear_sparse();
    return job;
  }

 private:
  static HostTensors examples(int64_t rows, uint64_t key) {
    const std::vector<int64_t> wide = random_ids({rows, 3}, 64, key + 1).values<int64_t>();
    return {{"a", random_ids({rows, 3}, 9, key)},
            {"b", HostTensor::of(DType::kI32, {rows, 3},
                                 std::vector<int32_t>(wide.begin(), wide.end()))},
            {"y", random_ids({rows}, 5, key + 2)}};
  }
};

}  // namespace sortie
