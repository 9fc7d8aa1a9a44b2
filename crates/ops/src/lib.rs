//! The operator table: shape rules and decompositions.
