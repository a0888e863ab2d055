"""kvsieve inside other projects. Each module imports its host only when it is used, and changes nothing until asked."""
