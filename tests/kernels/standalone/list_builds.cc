// Prints those of its arguments that name a build which this processor runs.
#include <cstdio>

#include "processor.h"

int main(int count, char** builds) {
  for (int i = 1; i < count; i++)
    if (processor::runs(builds[i])) std::puts(builds[i]);
}
