// The path of release 0.1. New code includes blockdraft/train.h.
#pragma once

#include "train/config/settings.h"
