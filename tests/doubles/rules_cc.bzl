"""A test double of rules_cc, for Bazel 9, which has no C rules of its own. It calls gcc directly."""

CcInfo = provider("A library and its dependencies.", fields = ["headers", "flags", "objects", "linkopts"])

def _compile(ctx):
    deps = [dep[CcInfo] for dep in ctx.attr.deps]
    root = ctx.label.workspace_root or "."
    flags = []
    for base in (root, ctx.bin_dir.path + "/" + root):
        flags.append("-iquote" + base)
        flags += ["-isystem%s/%s/%s" % (base, ctx.label.package or ".", each) for each in ctx.attr.includes]
    flags = depset(flags, transitive = [dep.flags for dep in deps])
    private = [file for file in ctx.files.srcs if file.extension != "c"]
    headers = depset(ctx.files.hdrs + private, transitive = [dep.headers for dep in deps])
    objects = []
    for source in ctx.files.srcs:
        if source.extension == "c":
            output = ctx.actions.declare_file("%s.objects/%d.o" % (ctx.label.name, len(objects)))
            ctx.actions.run(
                executable = "gcc",
                arguments = flags.to_list() + ctx.attr.copts + ["-c", source.path, "-o", output.path],
                inputs = depset([source], transitive = [headers]),
                outputs = [output],
                use_default_shell_env = True,
            )
            objects.append(output)
    return CcInfo(
        headers = headers,
        flags = flags,
        objects = depset(objects, transitive = [dep.objects for dep in deps]),
        linkopts = depset(ctx.attr.linkopts, transitive = [dep.linkopts for dep in deps]),
    )

def _library_impl(ctx):
    return [_compile(ctx)]

def _binary_impl(ctx):
    info = _compile(ctx)
    output = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.run_shell(
        command = 'gcc "$@" ' + " ".join(info.linkopts.to_list()),
        arguments = ["-o", output.path] + [file.path for file in info.objects.to_list()],
        inputs = info.objects,
        outputs = [output],
        use_default_shell_env = True,
    )
    return [DefaultInfo(executable = output)]

_ATTRS = {
    "copts": attr.string_list(),
    "deps": attr.label_list(providers = [CcInfo]),
    "hdrs": attr.label_list(allow_files = True),
    "includes": attr.string_list(),
    "linkopts": attr.string_list(),
    "linkshared": attr.bool(),
    "linkstatic": attr.bool(),
    "srcs": attr.label_list(allow_files = True),
}

cc_library = rule(implementation = _library_impl, attrs = _ATTRS)
cc_binary = rule(implementation = _binary_impl, attrs = _ATTRS, executable = True)
cc_test = rule(implementation = _binary_impl, attrs = _ATTRS, test = True)
