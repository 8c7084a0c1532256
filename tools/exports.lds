{
  global: rw_*;
  local: *;
};
