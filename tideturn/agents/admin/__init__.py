"""What commands do to a running pipeline, from outside its workers."""
