//! An interpreter for the classic BPF of seccomp filters.

use libc::*;

/// Runs a classic BPF program on a `struct seccomp_data`. `instruction` gives the word at an index. Returns `None` for
/// a program that the kernel would refuse.
pub fn evaluate(instruction: impl Fn(usize) -> Option<u64>, data: &[u32; 16]) -> Option<u32> {
    let mut accumulator = 0u32;
    let mut index = 0u32;
    let mut scratch = [0u32; 16];
    let mut next = 0;
    loop {
        let word = instruction(next)?;
        let code = u32::from(word as u16);
        let constant = (word >> 32) as u32;
        let operand = if code & BPF_X == 0 { constant } else { index };
        let load = || match code & 0xe0 {
            BPF_ABS => data.get(constant as usize / 4).copied(),
            BPF_MEM => scratch.get(constant as usize).copied(),
            BPF_LEN => Some(size_of_val(data) as u32),
            _ => Some(constant),
        };
        next += 1;
        match (code & 7, code & 0xf0) {
            (BPF_LD, _) => accumulator = load()?,
            (BPF_LDX, _) => index = load()?,
            (BPF_ST, _) => *scratch.get_mut(constant as usize)? = accumulator,
            (BPF_STX, _) => *scratch.get_mut(constant as usize)? = index,
            // The kernel ends such a program with a result of 0.
            (BPF_ALU, BPF_DIV) if operand == 0 => return Some(0),
            (BPF_ALU, operation) => accumulator = calculate(operation, accumulator, operand)?,
            (BPF_JMP, BPF_JA) => next += constant as usize,
            (BPF_JMP, test) => {
                let holds = match test {
                    BPF_JEQ => accumulator == operand,
                    BPF_JGT => accumulator > operand,
                    BPF_JGE => accumulator >= operand,
                    _ => accumulator & operand != 0,
                };
                next += usize::from((word >> if holds { 16 } else { 24 }) as u8);
            }
            (BPF_RET, source) => return Some(if source == 0 { constant } else { accumulator }),
            (_, 0) => index = accumulator,
            _ => accumulator = index,
        }
    }
}

fn calculate(operation: u32, left: u32, right: u32) -> Option<u32> {
    Some(match operation {
        BPF_ADD => left.wrapping_add(right),
        BPF_SUB => left.wrapping_sub(right),
        BPF_MUL => left.wrapping_mul(right),
        BPF_DIV => left.checked_div(right)?,
        BPF_OR => left | right,
        BPF_AND => left & right,
        BPF_LSH => left.wrapping_shl(right),
        BPF_RSH => left.wrapping_shr(right),
        BPF_NEG => left.wrapping_neg(),
        BPF_XOR => left ^ right,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(program: &[(u32, u8, u8, u32)], number: u32) -> Option<u32> {
        let word = |&(code, yes, no, constant): &(u32, u8, u8, u32)| {
            u64::from(code) | u64::from(yes) << 16 | u64::from(no) << 24 | u64::from(constant) << 32
        };
        evaluate(|index| program.get(index).map(word), &std::array::from_fn(|index| number + index as u32))
    }

    #[test]
    fn jumps_go_by_the_loaded_word_and_a_program_must_return() {
        let program = [
            (BPF_LD | BPF_ABS, 0, 0, 8),
            (BPF_JMP | BPF_JGE, 0, 1, 12),
            (BPF_RET, 0, 0, 7),
            (BPF_RET | BPF_A, 0, 0, 0),
        ];
        assert_eq!([9, 10].map(|number| run(&program, number)), [Some(11), Some(7)]);
        assert_eq!(run(&program[..2], 9), None);
    }

    #[test]
    fn values_pass_through_the_index_and_the_scratch_words() {
        let program = [
            (BPF_LD | BPF_ABS, 0, 0, 0),
            (BPF_ST, 0, 0, 3),
            (BPF_LDX | BPF_MEM, 0, 0, 3),
            (BPF_LD | BPF_IMM, 0, 0, 100),
            (BPF_ALU | BPF_DIV | BPF_X, 0, 0, 0),
            (BPF_ALU | BPF_OR, 0, 0, 1),
            (BPF_RET | BPF_A, 0, 0, 0),
        ];
        assert_eq!([5, 0].map(|number| run(&program, number)), [Some(21), Some(0)]);
    }
}
