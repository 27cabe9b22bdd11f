"""Files, arrays, limits and wording, which any folder but `tir` may use."""
