"""Token rows on disk: in --out, in the cache and in a run's folder, and the checks that they are as they were."""
