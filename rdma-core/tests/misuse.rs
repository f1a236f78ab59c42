//! The classic mistakes do not compile. `TRYBUILD=overwrite` records new messages.

#[test]
fn the_classic_mistakes_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
