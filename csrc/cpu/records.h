// What _engines/_engine.py hands to the CPU driver.
#pragma once

#include "methods/background_walk/records.h"
#include "methods/chains/records.h"
#include "methods/cubes/records.h"
#include "methods/curves/records.h"
#include "methods/descent/records.h"
#include "methods/leaf_walk/records.h"
#include "methods/path_walk/records.h"
#include "methods/prediction/records.h"
#include "methods/tables/records.h"

// The methods that a program does not use are null. Besides tables it has at most one, whose
// slots come after those of the tables.
struct Program {
  Encoding encoding;
  Assembly assembly;
  const LookupTables* tables;
  const PathWalk* path_walk;
  const LeafWalk* leaf_walk;
  const BackgroundWalk* background_walk;
  const Descent* descent;
  const Cubes* cubes;
  const Chains* chains;
  const Curves* curves;
  const Prediction* prediction;
};
