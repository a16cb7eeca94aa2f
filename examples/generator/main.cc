// Loads a model once, on two stages, and continues each line of ids that it reads:
//
//   printf '88 50 73\n85\n' | build/examples/generator tests/cases/gpt2/model
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>

#include "sortie/generator.h"

int main(int argc, char** argv) try {
  if (argc != 2) throw sortie::InputError("usage: generator FOLDER");
  sortie::Job job;
  job.mutable_model()->set_path(argv[1]);
  job.mutable_mesh()->set_pp(2);
  job.mutable_generation()->set_max_new_tokens(12);
  sortie::Generator generator(job);

  // feed() does not wait, so the model works on the first prompts while later ones are read.
  std::vector<int64_t> tickets;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const std::vector<int64_t> ids{std::istream_iterator<int64_t>(words), {}};
    tickets.push_back(generator.feed(ids));
  }
  for (const int64_t ticket : tickets) {
    const char* separator = "";
    for (const int64_t id : generator.fetch(ticket)) {
      std::cout << separator << id;
      separator = " ";
    }
    std::cout << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
