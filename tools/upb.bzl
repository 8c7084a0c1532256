"""Generates upb's C code for .proto files."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load(":rules.bzl", "SYSROOT_COPTS", "SYSROOT_DEPS")

def upb_library(name, srcs, **kwargs):
    """A library in which "PACKAGE/x.upb.h" declares the messages of x.proto.

    Args:
      name: the library's name.
      srcs: .proto files of this package.
      **kwargs: passed to cc_library.
    """
    stems = [src.removesuffix(".proto") for src in srcs]
    headers = [stem + suffix for stem in stems for suffix in (".upb.h", ".upb_minitable.h")]
    sources = [stem + ".upb_minitable.c" for stem in stems]
    protoc = Label("@rankwire_deps//:bin/protoc")
    upb = Label("@rankwire_deps//:bin/protoc-gen-upb")
    minitable = Label("@rankwire_deps//:bin/protoc-gen-upb_minitable")
    root = native.package_relative_label(name).workspace_root or "."
    native.genrule(
        name = name + "_generate",
        srcs = srcs,
        outs = headers + sources,
        tools = [protoc, upb, minitable],
        cmd = " ".join([
            "$(execpath %s) --proto_path=%s" % (protoc, root),
            "--plugin=$(execpath %s) --upb_out=$(BINDIR)/%s" % (upb, root),
            "--plugin=$(execpath %s) --upb_minitable_out=$(BINDIR)/%s" % (minitable, root),
            "$(SRCS)",
        ]),
    )
    cc_library(
        name = name,
        srcs = sources,
        hdrs = headers,
        copts = ["-std=c17", "-fvisibility=hidden"] + SYSROOT_COPTS,
        linkstatic = True,
        deps = [Label("//tools/deps:upb")] + SYSROOT_DEPS,
        **kwargs
    )

def descriptor_library(name, srcs, symbol, **kwargs):
    """NAME.binpb, the FileDescriptorSet of `srcs`, and a library that holds its bytes.

    Args:
      name: the library's name.
      srcs: .proto files of this package. In the set, each comes after those that it imports.
      symbol: names the array of bytes, and with "_size" its size_t.
      **kwargs: passed to cc_library.
    """
    protoc = Label("@rankwire_deps//:bin/protoc")
    root = native.package_relative_label(name).workspace_root or "."
    descriptors = "$(execpath %s.binpb)" % name
    native.genrule(
        name = name + "_generate",
        srcs = srcs,
        outs = [name + ".binpb", name + ".c"],
        tools = [protoc],
        cmd = " ".join([
            "$(execpath %s) --proto_path=%s --include_imports" % (protoc, root),
            "--descriptor_set_out=%s $(SRCS) && {" % descriptors,
            "echo '#include <stddef.h>';",
            "echo 'const unsigned char %s[] = {';" % symbol,
            "od -An -v -tu1 %s | sed 's/[0-9][0-9]*/&,/g';" % descriptors,
            "echo '}; const size_t %s_size = sizeof %s;';" % (symbol, symbol),
            "} > $(execpath %s.c)" % name,
        ]),
    )
    cc_library(
        name = name,
        srcs = [name + ".c"],
        copts = ["-std=c17", "-fvisibility=hidden"] + SYSROOT_COPTS,
        deps = SYSROOT_DEPS,
        linkstatic = True,
        **kwargs
    )
