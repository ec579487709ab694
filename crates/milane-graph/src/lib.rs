//! Typed WebNN graphs: builder, validation, composite ops, rewrites and autodiff.
