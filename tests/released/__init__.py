"""Files that releases have written, which every later release must open."""

# The learners that have such files. Add a learner here when it is released.
RELEASED_LEARNERS = {
    "classification": ("auto", "vfdt", "cvfdt", "sea", "wce", "repro", "rules", "forest", "knn", "linear"),
    "regression": ("auto", "linear", "knn"),
    "clustering": ("clustream", "hpstream", "denstream", "dstream", "birch", "stream", "kmeans", "som"),
}
