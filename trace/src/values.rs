//! The arguments and results of calls: a function's [`Signature`], and the words that a record holds its values in.

use std::sync::Arc;

/// How to read a value's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Type {
    /// The value was not recorded, and has no word.
    Unknown = 0,
    /// An integer in the low bytes of one word.
    Signed = 1,
    /// The same, without a sign.
    Unsigned = 2,
    /// A `float` or a `double` in the low bytes of one word.
    Float = 3,
    /// One word.
    Address = 4,
    /// A [`text_header`] and the bytes, padded to whole words. Or, if nothing could be read, [`UNREAD`] and the address.
    Text = 5,
    /// One word, from a register whose type is not known.
    Register = 6,
}

/// In place of a [`text_header`], for a string that could not be read.
pub const UNREAD: u64 = 0;

/// The word before a string's bytes.
pub fn text_header(length: usize, is_cut: bool) -> u64 {
    (length as u64) << 2 | u64::from(is_cut) << 1 | 1
}

/// A parameter, or a result, which has no name.
#[derive(Clone, PartialEq, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Parameter {
    /// Its name in the source.
    #[prost(string, tag = "1")]
    pub name: String,
    /// Its [`Type`].
    #[prost(enumeration = "Type", tag = "2")]
    pub kind: i32,
    /// The size of a number.
    #[prost(uint32, tag = "3")]
    pub bytes: u32,
}

/// What the records of a function's calls hold.
#[derive(Clone, PartialEq, prost::Message)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
pub struct Signature {
    /// In the order of their words.
    #[prost(message, repeated, tag = "1")]
    pub parameters: Vec<Parameter>,
    /// None if it returns nothing that is recorded.
    #[prost(message, optional, tag = "2")]
    pub result: Option<Parameter>,
}

/// An argument or a result.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Value {
    Unknown,
    Signed(i64),
    Unsigned(u64),
    Single(f32),
    Double(f64),
    Address(u64),
    Text { bytes: Vec<u8>, is_cut: bool },
    Register(i64),
}

impl Parameter {
    /// Takes this parameter's value off the start of `words`.
    fn take(&self, words: &mut &[u64]) -> Option<Value> {
        let unused_bits = 64 - 8 * self.bytes.clamp(1, 8);
        let mut next = || words.split_off_first().copied();
        Some(match self.kind() {
            Type::Unknown => Value::Unknown,
            Type::Signed => Value::Signed((next()? << unused_bits).cast_signed() >> unused_bits),
            Type::Unsigned => Value::Unsigned(next()? << unused_bits >> unused_bits),
            Type::Float if self.bytes == 4 => Value::Single(f32::from_bits(next()? as u32)),
            Type::Float => Value::Double(f64::from_bits(next()?)),
            Type::Address => Value::Address(next()?),
            Type::Register => Value::Register(next()?.cast_signed()),
            Type::Text => match next()? {
                UNREAD => Value::Address(next()?),
                header => {
                    let length = (header >> 2) as usize;
                    let text = words.split_off(..length.div_ceil(8))?;
                    let bytes = text.iter().flat_map(|word| word.to_le_bytes()).take(length).collect();
                    Value::Text { bytes, is_cut: header & 2 != 0 }
                }
            },
        })
    }
}

/// The values of one entry or exit, still as words.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Values<'a> {
    pub signature: &'a Arc<Signature>,
    pub words: &'a [u64],
}

impl<'a> Values<'a> {
    /// An entry's arguments, with their names.
    pub fn arguments(self) -> impl Iterator<Item = (&'a str, Value)> {
        let mut words = self.words;
        let take = move |one: &'a Parameter| (one.name.as_str(), one.take(&mut words).unwrap_or(Value::Unknown));
        self.signature.parameters.iter().map(take)
    }

    /// An exit's result.
    pub fn result(mut self) -> Option<Value> {
        self.signature.result.as_ref()?.take(&mut self.words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(types: &[(Type, u32)], words: &[u64]) -> Vec<Value> {
        let parameter = |&(kind, bytes): &(Type, u32)| Parameter { name: String::new(), kind: kind.into(), bytes };
        let signature = Arc::new(Signature { parameters: types.iter().map(parameter).collect(), result: None });
        Values { signature: &signature, words }.arguments().map(|(_, value)| value).collect()
    }

    #[test]
    fn a_number_ignores_the_rest_of_its_register() {
        let types = [(Type::Signed, 1), (Type::Unknown, 0), (Type::Unsigned, 4), (Type::Float, 4)];
        let words = [0x1234_56fe, u64::MAX, 7 << 32 | u64::from(1.5f32.to_bits())];
        let expected = [Value::Signed(-2), Value::Unknown, Value::Unsigned(u32::MAX.into()), Value::Single(1.5)];
        assert_eq!(decoded(&types, &words), expected);
    }

    #[test]
    fn a_string_takes_its_own_words_and_never_more_than_there_are() {
        let words = [text_header(2, true), u64::from_le_bytes(*b"hi......"), UNREAD, 16, u64::MAX];
        let expected = [Value::Text { bytes: b"hi".into(), is_cut: true }, Value::Address(16), Value::Unknown];
        assert_eq!(decoded(&[(Type::Text, 8); 3], &words), expected);
    }
}
