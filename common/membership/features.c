/* Reads the version that a peer announces. */
#include "common/membership/features.h"

#include "common/base/text.h"

rw_version rw_version_read(upb_StringView announced) {
  rw_version given;
  rw_view_to_string(given.text, sizeof given.text, announced);
  rw_version version;
  rw_text_clean(version.text, sizeof version.text,
                given.text[0] == '\0' ? RW_FIRST_VERSION : given.text);
  return version;
}
