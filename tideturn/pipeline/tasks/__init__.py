"""What differs between classification, regression and clustering: answers, scores and messages."""
