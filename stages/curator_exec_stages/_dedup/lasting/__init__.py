"""The index that `ExactDedup` and `FuzzyDedup` keep from run to run."""
