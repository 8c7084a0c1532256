"""A file cannot read a built-in name that it also defines."""

NativeCcInfo = CcInfo  # buildifier: disable=native-cc-info
