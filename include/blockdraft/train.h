// Public: training a drafter. It gives TrainingRun, with the TrainSettings, TokenRows and Observer that it takes.
#pragma once

#include "train/run/training_run.h"
