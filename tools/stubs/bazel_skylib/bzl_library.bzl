"""Stands in for the one Skylib rule that Bazel's own packages load."""

def bzl_library(name, srcs = [], **_kwargs):
    native.filegroup(name = name, srcs = srcs)
