//! Applies the rules of an unwind table in full, as a debugger does: any expression, and any register.
//!
//! A walk follows only the stack pointer and the frame pointer. If a rule needs another register, its place is found by
//! unwinding again with all of them, from the agent's own frame.

use gimli::{CfaRule, Encoding, EvaluationResult, Format, Register, RegisterRule, UnwindExpression, Value};
use hook::frames::Row;

use super::tables;
use crate::record::modules::modules;
use crate::record::own_stack::Reader;
use crate::sys::arch::{Frame, Step, strip_signature};
use crate::sys::lock::{self, Held};

/// The general registers have lower DWARF numbers than this.
const REGISTERS: usize = 32;
/// An expression can loop.
const MAX_OPERATIONS: u32 = 1000;
const MAX_FRAMES: usize = 4 * trace::record::MAX_STACK_DEPTH;

type Read<'a> = dyn FnMut(usize) -> Option<usize> + 'a;

/// A frame, with the address at which each of its registers is stored, if that is known.
#[derive(Clone, Copy)]
struct State {
    frame: Frame,
    slots: [Option<usize>; REGISTERS],
}

impl State {
    fn new(frame: Frame, mut slots: [Option<usize>; REGISTERS]) -> Self {
        frame.slots().for_each(|(register, slot)| slots[usize::from(register.0)] = Some(slot));
        Self { frame, slots }
    }

    fn slot(&self, register: Register) -> Option<usize> {
        *self.slots.get(usize::from(register.0))?
    }

    fn value(&self, register: Register, read: &mut Read<'_>) -> Option<usize> {
        match register {
            Frame::STACK_POINTER => Some(self.frame.stack_pointer()),
            Frame::INSTRUCTION_POINTER => Some(self.frame.address),
            _ => read(self.slot(register)?),
        }
    }

    fn evaluate(
        &self,
        row: &Row<'_>,
        expression: &UnwindExpression<usize>,
        cfa: Option<usize>,
        read: &mut Read<'_>,
    ) -> Option<usize> {
        let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };
        let mut evaluation = row.expression(expression)?.evaluation(encoding);
        evaluation.set_max_iterations(MAX_OPERATIONS);
        cfa.into_iter().for_each(|cfa| evaluation.set_initial_value(cfa as u64));
        let mut progress = evaluation.evaluate();
        loop {
            progress = match progress.ok()? {
                EvaluationResult::Complete => return Some(evaluation.value_result()?.to_u64(u64::MAX).ok()? as usize),
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.value(register, read)? as u64))
                }
                EvaluationResult::RequiresMemory { address, size: size @ 1..=8, .. }
                    if address % 8 + u64::from(size) <= 8 =>
                {
                    let word = read(address as usize & !7)? as u64 >> (8 * (address % 8));
                    evaluation.resume_with_memory(Value::Generic(word & u64::MAX >> (64 - 8 * size)))
                }
                _ => return None,
            };
        }
    }

    /// Where the caller's value of a register is stored.
    fn callers_slot(&self, row: &Row<'_>, register: Register, cfa: usize, read: &mut Read<'_>) -> Option<usize> {
        match row.rules.register(register) {
            None => self.slot(register).filter(|_| Frame::PRESERVED.contains(&register)),
            Some(RegisterRule::SameValue) => self.slot(register),
            Some(RegisterRule::Register(other)) => self.slot(other),
            Some(RegisterRule::Offset(offset)) => Some(cfa.wrapping_add_signed(offset as isize)),
            Some(RegisterRule::Expression(expression)) => self.evaluate(row, &expression, Some(cfa), read),
            Some(_) => None,
        }
    }

    fn callers_value(&self, row: &Row<'_>, register: Register, cfa: usize, read: &mut Read<'_>) -> Option<usize> {
        match row.rules.register(register) {
            None if register == Frame::STACK_POINTER => Some(cfa),
            Some(RegisterRule::ValOffset(offset)) => Some(cfa.wrapping_add_signed(offset as isize)),
            Some(RegisterRule::ValExpression(expression)) => self.evaluate(row, &expression, Some(cfa), read),
            _ => {
                let slot = self.callers_slot(row, register, cfa, read)?;
                read(slot)
            }
        }
    }

    fn caller_by(&self, row: &Row<'_>, read: &mut Read<'_>) -> Option<Self> {
        let cfa = match *row.rules.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.value(register, read)?.wrapping_add_signed(offset as isize)
            }
            CfaRule::Expression(ref expression) => self.evaluate(row, expression, None, read)?,
        };
        let address =
            self.callers_value(row, row.return_address, cfa, read)?.checked_sub(usize::from(!row.is_signal_frame))?;
        let stack_pointer = self.callers_value(row, Frame::STACK_POINTER, cfa, read)?;
        let slots: [_; REGISTERS] =
            std::array::from_fn(|number| self.callers_slot(row, Register(number as u16), cfa, read));
        // Nothing can be read at 0, so a step that needs a lost frame pointer ends the walk.
        let frame_pointer_slot = slots[usize::from(Frame::FRAME_POINTER.0)].unwrap_or(0);
        Some(Self { frame: Frame::new(address, stack_pointer, frame_pointer_slot), slots })
    }

    fn caller(&self, held: Held<'_>, read: &mut Read<'_>) -> Option<Self> {
        let address = self.frame.address;
        if hook::Thunk::at(address).is_some() {
            return Some(Self::new(self.frame.caller(Step::THUNK, read)?, self.slots));
        }
        let modules = modules(held);
        let loaded = modules.at(address);
        loaded
            .and_then(|loaded| tables::with_row(held, loaded, address, |row| self.caller_by(row, read)))
            .unwrap_or_else(|| {
                Some(Self::new(self.frame.caller(tables::step_at(held, loaded, address)?, read)?, [None; REGISTERS]))
            })
    }

    /// Unwinds from here until it comes to `goal`.
    fn unwind_to(self, held: Held<'_>, goal: Frame) -> Option<Self> {
        let mut reader = Reader::wary();
        let mut read = |address: usize| reader.read(address).map(strip_signature);
        let all = std::iter::successors(Some(self), |state| state.caller(held, &mut read));
        let place = |frame: Frame| (frame.address, frame.stack_pointer());
        all.take(MAX_FRAMES).find(|state| place(state.frame) == place(goal))
    }
}

/// The frame that called `frame`, which is on the calling thread's stack. Each value that it depends on comes from `read`.
#[cold]
#[inline(never)]
pub fn caller(frame: Frame, read: &mut Read<'_>) -> Option<Frame> {
    let mut values = [0; Frame::PRESERVED.len()];
    let here = Frame::here(&mut values);
    let interpret = |held: Held<'_>| {
        State::new(frame, [None; REGISTERS])
            .caller(held, read)
            .or_else(|| {
                let mut slots = [None; REGISTERS];
                for (register, value) in Frame::PRESERVED.iter().zip(&values) {
                    slots[usize::from(register.0)] = Some(std::ptr::from_ref(value) as usize);
                }
                State::new(frame, State::new(here, slots).unwind_to(held, frame)?.slots).caller(held, read)
            })
            .map(|state| state.frame)
    };
    lock::with(interpret).flatten()
}
