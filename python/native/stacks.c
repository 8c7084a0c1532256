/* Reads the stacks of Python's threads for the agent's inspector: with the GIL if that comes soon,
 * and otherwise through faulthandler. */
#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/inspector.h"
#include "common/base/text.h"
#include "common/base/thread.h"
#include "python/native/gil.h"
#include "python/native/module.h"
#include "python/native/stack_text.h"

static const rw_time gil_timeout = 300 * RW_MILLISECOND;

/* Set before the first stack is asked for. */
static PyObject *describe;
static py_stack_layout layout;
/* At most one of these two functions is set: see find_dump_function. */
static const char *(*dump_threads)(int file, PyInterpreterState *, PyThreadState *);
static int dump_signal;
static void (*dump_handler)(int);

/* The one thread that asks for the GIL. It stays blocked for as long as another holds that. */
static struct {
  rw_mutex lock;
  pthread_cond_t ended;
  bool running;
  char *dump;
} reader = {.lock = RW_MUTEX(RW_LOCK_STACK_READER)};

__attribute__((constructor)) static void init_reader(void) { rw_cond_init(&reader.ended); }

static char *describe_threads(void) {
  /* Some releases of 3.11 deadlock if a collection begins inside this function. */
  int collecting = PyGC_Disable();
  PyObject *function = PySys_GetObject("_current_frames");
  PyObject *frames = function == NULL ? NULL : PyObject_CallNoArgs(function);
  if (collecting) {
    PyGC_Enable();
  }
  PyObject *bytes = frames == NULL ? NULL : PyObject_CallFunctionObjArgs(describe, frames, NULL);
  const char *text = bytes == NULL ? NULL : PyBytes_AsString(bytes);
  char *dump = text == NULL ? NULL : strdup(text);
  PyErr_Clear();
  Py_XDECREF(bytes);
  Py_XDECREF(frames);
  return dump;
}

static void *read_with_gil(void *Py_UNUSED(unused)) {
  PyGILState_STATE state = PyGILState_UNLOCKED;
  char *dump = NULL;
  if (py_enter(&state)) {
    dump = describe_threads();
    PyGILState_Release(PyGILState_LOCKED); /* what keeps the state of a pool's thread */
    py_leave(state);
  }
  rw_lock(&reader.lock);
  free(reader.dump);
  reader.dump = dump;
  reader.running = false;
  pthread_cond_broadcast(&reader.ended);
  rw_unlock(&reader.lock);
  return NULL;
}

static char *dump_with_gil(void) {
  rw_time deadline = rw_after(gil_timeout);
  pthread_t thread;
  rw_lock(&reader.lock);
  free(reader.dump); /* one that came too late */
  reader.dump = NULL;
  if (!reader.running && rw_thread_start(&thread, "rw-stack", read_with_gil, NULL, NULL) == RW_OK) {
    reader.running = true;
    pthread_detach(thread);
  }
  while (reader.running && rw_cond_wait_until(&reader.ended, &reader.lock, deadline)) {
  }
  char *dump = reader.dump;
  reader.dump = NULL;
  rw_unlock(&reader.lock);
  return dump;
}

/* A fault ends it with no core dump, and none of the program's handlers. */
static int dump_in_child(void *file) {
  static const int endings[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGALRM};
  sigset_t blocked;
  sigfillset(&blocked);
  for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
    sigaction(endings[i], &(struct sigaction){.sa_handler = _exit}, NULL);
    sigdelset(&blocked, endings[i]);
  }
  rw_signals_restore(&blocked);
  alarm(1);
  if (dump_threads != NULL) {
    dump_threads(*(int *)file, NULL, NULL);
  } else if (dup2(*(int *)file, STDERR_FILENO) >= 0) {
    dump_handler(dump_signal);
  }
  return 0;
}

/* faulthandler follows pointers that the holder of the GIL may free at any moment, and a signal to
 * stop that thread would end its sleep or its poll with EINTR. So the dump runs as posix_spawn's
 * child does: in a process that shares our memory, but not our handlers, descriptors or fate. It
 * has no exit signal, so the program gets no SIGCHLD, and its wait() does not see it. */
static char *dump_without_gil(void) {
  bool can_dump = dump_threads != NULL || dump_handler != NULL;
  int file = can_dump ? memfd_create("rankwire-stack", MFD_CLOEXEC) : -1;
  if (file < 0) {
    return NULL;
  }
  _Alignas(16) char stack[128 * 1024];
  pid_t child = clone(dump_in_child, stack + sizeof stack, CLONE_VM | CLONE_VFORK, &file);
  while (child > 0 && waitpid(child, NULL, __WCLONE) < 0 && errno == EINTR) {
  }
  off_t size = lseek(file, 0, SEEK_END);
  char *dump = size > 0 ? calloc((size_t)size + 1, 1) : NULL;
  if (dump != NULL && pread(file, dump, (size_t)size, 0) < 0) {
    dump[0] = '\0';
  }
  close(file);
  return dump;
}

static char *read_stacks(size_t limit) {
  char *dump = dump_with_gil();
  const char *preface = dump != NULL ? "" : "A thread holds the GIL, and has not released it.\n";
  dump = dump != NULL ? dump : dump_without_gil();
  char *text = dump == NULL ? NULL : py_stack_text(dump, &layout, preface, limit);
  free(dump);
  return text;
}

/* Unlike signal.getsignal, this sees the handlers that C code has set. */
static PyObject *signal_is_unused(PyObject *Py_UNUSED(module), PyObject *argument) {
  int number = 0;
  struct sigaction action;
  if (!PyArg_Parse(argument, "i", &number)) {
    return NULL;
  }
  sigset_t blocked; /* as for sigwait or a signalfd */
  pthread_sigmask(SIG_BLOCK, NULL, &blocked);
  return PyBool_FromLong(sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_DFL &&
                         !sigismember(&blocked, number));
}

/* Up to 3.12, the function behind faulthandler is exported. After that it can be reached only
 * through a signal's handler, which is second best: once a dump has faulted in it, it writes no
 * other. With neither, stacks are still read while the GIL can be had. */
static void find_dump_function(PyObject *register_dump) {
  if (Py_Version < 0x030D0000) {
    *(void **)&dump_threads = dlsym(RTLD_DEFAULT, "_Py_DumpTracebackThreads");
  }
  if (dump_threads != NULL) {
    return;
  }
  stack_t alternate; /* faulthandler would replace that of this thread */
  sigaltstack(NULL, &alternate);
  PyObject *number = PyObject_CallNoArgs(register_dump);
  dump_signal = number == NULL ? 0 : (int)PyLong_AsLong(number);
  Py_XDECREF(number);
  PyErr_Clear();
  if ((alternate.ss_flags & SS_DISABLE) == 0) {
    sigaltstack(&alternate, NULL);
  }
  struct sigaction action;
  if (dump_signal > 0 && sigaction(dump_signal, NULL, &action) == 0) {
    dump_handler = action.sa_handler;
  }
}

static PyObject *serve_stacks(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *function = NULL;
  PyObject *register_dump = NULL;
  const char *standard_library = NULL;
  const char *package = NULL;
  /* The main thread is another in a forked child. */
  if (!PyArg_ParseTuple(arguments, "OOkyy", &function, &register_dump, &layout.main_thread,
                        &standard_library, &package)) {
    return NULL;
  }
  if (describe == NULL) {
    describe = Py_NewRef(function);
    rw_text_copy(layout.standard_library, sizeof layout.standard_library, standard_library);
    rw_text_copy(layout.package, sizeof layout.package, package);
    find_dump_function(register_dump);
    rw_inspector_set_stack_source(read_stacks);
  }
  Py_RETURN_NONE;
}

bool py_stacks_init(PyObject *module) {
  static PyMethodDef functions[] = {
      METHOD("serve_stacks", serve_stacks, METH_VARARGS),
      METHOD("signal_is_unused", signal_is_unused, METH_O),
      {0},
  };
  return PyModule_AddFunctions(module, functions) == 0;
}
