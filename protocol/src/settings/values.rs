//! Reads values as people type them. Each reader returns `None` for what it cannot take.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Paths with colons between them. A backslash escapes a colon or a backslash.
pub fn split_paths(list: &[u8]) -> Vec<PathBuf> {
    let mut paths = vec![Vec::new()];
    let mut bytes = list.trim_ascii().iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match (byte, paths.last_mut()) {
            (b':', _) | (_, None) => paths.push(Vec::new()),
            (_, Some(path)) => path.push(bytes.next_if(|next| byte == b'\\' && b":\\".contains(next)).unwrap_or(byte)),
        }
    }
    paths.iter().filter(|path| !path.is_empty()).map(|path| OsStr::from_bytes(path).into()).collect()
}

/// The value for a setting that takes these paths.
pub fn join_paths(paths: &[PathBuf]) -> Vec<u8> {
    let escape = |&byte: &u8| [b'\\', byte].into_iter().skip(usize::from(!b":\\".contains(&byte)));
    paths.iter().flat_map(|path| path.as_os_str().as_bytes().iter().flat_map(escape).chain([b':'])).collect()
}

/// Stores a value that could be read, and says whether there was one.
pub fn set<T>(field: &mut T, value: Option<T>) -> Option<()> {
    value.map(|value| *field = value)
}

pub fn choice<T: Copy>(value: &[u8], choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(name, _)| value.trim_ascii().eq_ignore_ascii_case(name.as_bytes())).map(|&(_, value)| value)
}

/// Items with commas or spaces between them.
pub fn list<T>(value: &[u8], read: impl Fn(&[u8]) -> Option<T>) -> Option<Vec<T>> {
    value.split(|&byte| byte == b',' || byte.is_ascii_whitespace()).filter(|item| !item.is_empty()).map(read).collect()
}

/// The bits of one or more choices.
pub fn bits(value: &[u8], choices: &[(&str, u32)]) -> Option<u32> {
    list(value, |item| choice(item, choices))?.into_iter().reduce(|set, bit| set | bit)
}

pub fn yes_or_no(value: &[u8]) -> Option<bool> {
    let any_of = |words: [&str; 5], meaning: bool| choice(value, &words.map(|word| (word, meaning)));
    any_of(["y", "yes", "on", "true", "1"], true).or_else(|| any_of(["n", "no", "off", "false", "0"], false))
}

pub fn number(value: &[u8]) -> Option<usize> {
    let text = str::from_utf8(value).ok()?.trim().to_ascii_lowercase();
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| usize::from_str_radix(digits, 16)).ok()
}

/// A path, or none for an empty value.
pub fn path(value: &[u8]) -> Option<Option<PathBuf>> {
    Some((!value.is_empty()).then(|| OsStr::from_bytes(value).into()))
}

/// A number, perhaps with a fraction, times what `unit` makes of the word after it.
fn quantity(value: &[u8], unit: impl Fn(&[u8]) -> Option<u64>) -> Option<u64> {
    let text = str::from_utf8(value).ok()?.trim();
    let (amount, word) =
        text.split_at(text.find(|next: char| !next.is_ascii_digit() && next != '.').unwrap_or(text.len()));
    let amount: f64 = amount.parse().ok()?;
    let product = amount * if amount == 0.0 && word.is_empty() { 0.0 } else { unit(word.as_bytes())? as f64 };
    (product < u64::MAX as f64).then_some(product.round() as u64)
}

/// A number of bytes. Every suffix is a power of 1024.
pub fn size(value: &[u8]) -> Option<u64> {
    let unit = |word: &[u8]| match &word.trim_ascii().to_ascii_lowercase()[..] {
        b"b" => Some(1),
        [letter] | [letter, b'b' | b'i'] | [letter, b'i', b'b'] => {
            Some(1024 << (10 * b"kmgtp".iter().position(|known| known == letter)?))
        }
        _ => None,
    };
    number(value).map(|bytes| bytes as u64).or_else(|| quantity(value, unit))
}

/// A part of a whole: `1%`, `0.01` or `1/100`.
pub fn share(value: &[u8]) -> Option<f64> {
    let text = str::from_utf8(value).ok()?.trim();
    let read = |number: &str| number.trim().parse::<f64>().ok();
    let (part, whole) =
        text.strip_suffix('%').map(|part| (part, "100")).or(text.split_once('/')).unwrap_or((text, "1"));
    Some(read(part)? / read(whole)?).filter(|share| (0.0..=1.0).contains(share))
}

/// A size, or a share of physical memory.
pub fn size_or_share(value: &[u8]) -> Option<u64> {
    let system = rustix::system::sysinfo();
    size(value).or_else(|| Some((share(value)? * system.totalram as f64 * f64::from(system.mem_unit)) as u64))
}

pub fn hertz(value: &[u8]) -> Option<u64> {
    let units = [("hz", 1), ("khz", 1000), ("mhz", 1_000_000), ("ghz", 1_000_000_000)];
    let plain = str::from_utf8(value).ok()?.trim().parse::<f64>().ok().filter(|rate| rate.is_finite());
    plain.map(|rate| rate as u64).or_else(|| quantity(value, |word| choice(word, &units))).filter(|&rate| rate > 0)
}

/// A time with its unit.
pub fn duration_ns(value: &[u8]) -> Option<u64> {
    const SECOND: u64 = 1_000_000_000;
    let short = [("ns", 1), ("us", 1000), ("µs", 1000), ("ms", 1_000_000), ("s", SECOND)];
    let long = [("m", 60 * SECOND), ("min", 60 * SECOND), ("h", 3600 * SECOND), ("d", 86_400 * SECOND)];
    quantity(value, |word| choice(word, &short).or_else(|| choice(word, &long)))
}

/// A signal that a handler can be set for. An empty value is none.
pub fn signal(value: &[u8]) -> Option<Option<i32>> {
    const KILL_STOP_AND_LIBCS_OWN: [i32; 4] = [9, 19, 32, 33];
    let text = str::from_utf8(value).ok()?.trim().to_ascii_uppercase();
    let is_named = |&signal: &i32| {
        let name = crate::signal_name(signal);
        name.is_some_and(|name| name == text || name[3..] == text) || text == signal.to_string()
    };
    let found = (1..=64).filter(|signal| !KILL_STOP_AND_LIBCS_OWN.contains(signal)).find(is_named);
    (found.is_some() || text.is_empty()).then_some(found)
}

/// A list of signals as a mask, in which bit `n - 1` is for signal `n`.
pub fn signal_set(value: &[u8]) -> Option<u64> {
    let sets = list(value, |item| if item == b"*" { Some(u64::MAX) } else { Some(1 << (signal(item)?? - 1)) })?;
    Some(sets.into_iter().fold(0, |all, set| all | set))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_their_unit() {
        let read = ["0", " 1.5 MS\r", "10us", "2s", "5", "-1s", "1e99s", "ms"].map(|text| duration_ns(text.as_bytes()));
        assert_eq!(read, [Some(0), Some(1_500_000), Some(10_000), Some(2_000_000_000), None, None, None, None]);
    }

    #[test]
    fn sizes_and_shares_read_as_people_type_them() {
        let sizes = ["512K", " 1.5 GB\r", "4MiB", "0X1000", "7", "3 b"].map(|text| size(text.as_bytes()).unwrap());
        assert_eq!(sizes, [512 << 10, 3 << 29, 4 << 20, 4096, 7, 3]);
        assert_eq!(["", "-1", "1.5", "K", "5 kg", "99999999P", "0x"].map(|text| size(text.as_bytes())), [None; 7]);
        assert_eq!(["25 %", "0.25", "1 / 4"].map(|text| share(text.as_bytes())), [Some(0.25); 3]);
        assert_eq!(["101%", "1/0", "nan"].map(|text| share(text.as_bytes())), [None; 3]);
        assert_eq!(size_or_share(b"50%"), size_or_share(b"1.0").map(|all| all / 2));
        assert_eq!(["2.4 GHz", "2.4e9", "2400000000"].map(|text| hertz(text.as_bytes())), [Some(2_400_000_000); 3]);
    }

    #[test]
    fn signals_go_by_name_or_number() {
        assert_eq!([" usr1", "SIGUSR1\r", "10"].map(|text| signal(text.as_bytes())), [Some(Some(10)); 3]);
        assert_eq!(["KILL", "0", "65", "SIG"].map(|text| signal(text.as_bytes())), [None; 4]);
    }
}
