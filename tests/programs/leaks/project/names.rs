pub fn parse_name(text: &str) -> usize {
    let copy = text.to_owned();
    if std::env::var("LEAK").is_ok_and(|value| !value.is_empty()) { copy.leak().len() } else { copy.len() }
}

#[test]
fn length() {
    assert!((0..10).all(|_| parse_name("inject") == 6));
}
