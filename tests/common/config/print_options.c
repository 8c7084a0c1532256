/* Prints the option table for option_table_test.py: a row's name, variable and type in rw_options,
 * and for a number its default, lowest and highest value. */
#include <rankwire/options.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "common/config/option_table.h"

#define TYPE_OF(field)            \
  _Generic((rw_options){0}.field, \
      const char *: "str",        \
      bool: "bool",               \
      double: "float",            \
      default: "int")
#define PRINT_SPECIAL(field, variable) \
  printf("%s %s %s\n", #field, text_of(variable), TYPE_OF(field));
#define PRINT_NUMERIC(field, variable, type, fallback, low, high)                   \
  printf("%s %s %s %.15g %.15g %.15g\n", #field, text_of(variable), TYPE_OF(field), \
         (double)(fallback), (double)(low), (double)(high));

static const char *text_of(const char *variable) { return variable == NULL ? "-" : variable; }

int main(void) {
  RW_SPECIAL_OPTIONS(PRINT_SPECIAL)
  RW_NUMERIC_OPTIONS(PRINT_NUMERIC)
  return 0;
}
