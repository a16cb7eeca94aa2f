#include "sortie/sortie.h"

int main(int argc, char** argv) {
  return sortie::main(argc, argv);
}
