#define KB_NAME write_maxima2
#define KB_STAGES 8
#define KB_BOUNDS __maxnreg__(88)
#include "indexer/blocks/hopper.cu"
