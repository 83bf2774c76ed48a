// The path of release 0.1. New code includes blockdraft/generate.h.
#pragma once

#include "decode/replies.h"
#include "eval/acceptance.h"
#include "generate/decoder.h"
