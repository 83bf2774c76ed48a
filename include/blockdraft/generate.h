// Public: decoding. It gives Target and Drafter, `generate_replies` for many prompts, and Decoder for one.
#pragma once

#include "generate/decoder.h"
#include "generate/replies.h"
