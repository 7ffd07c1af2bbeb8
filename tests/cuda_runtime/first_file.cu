// The first file of a program or plugin, whose constructors run before the others are registered.
#include "globals.cuh"

__global__ void store_in_first_file(int bin) { store_taps(bin); }

#if !defined(PLUGIN) && !defined(__CUDACC_RDC__)
static const int tap = 9;
static const cudaError_t status = cudaMemcpyToSymbol(UNUSED_TAP, &tap, sizeof tap);
#endif
