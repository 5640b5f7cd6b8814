//! The string functions that compiled code calls by itself.

/// Gives the calling library private ones. A program or a sanitizer may replace libc's with functions
/// that are not ready when the agent starts, or that allocate.
#[doc(hidden)]
#[macro_export]
macro_rules! private_string_functions {
    () => {
        ::core::arch::global_asm!(
            ".irp name, memcpy, memmove, memset, memcmp, bcmp, strlen",
            ".globl \\name",
            ".hidden \\name",
            ".type \\name, @function",
            ".endr",
            "memmove:",
            "mov rax, rdi",
            "sub rax, rsi",
            "cmp rax, rdx",
            "jae memcpy",
            // The source's end would be overwritten before it is read, so go backwards.
            "mov rax, rdi",
            "2: mov cl, [rsi + rdx - 1]",
            "mov [rdi + rdx - 1], cl",
            "dec rdx",
            "jnz 2b",
            "ret",
            "memcpy:",
            "mov rax, rdi",
            "mov rcx, rdx",
            // `rep` takes longer to start than a few words take to copy.
            "test rdx, ~504",
            "jnz 3f",
            "add rsi, rdx",
            "add rdi, rdx",
            "neg rcx",
            "jz 4f",
            "2: mov rdx, [rsi + rcx]",
            "mov [rdi + rcx], rdx",
            "add rcx, 8",
            "jnz 2b",
            "ret",
            "3: rep movsb",
            "4: ret",
            "memset:",
            "mov r8, rdi",
            "mov eax, esi",
            "mov rcx, rdx",
            "rep stosb",
            "mov rax, r8",
            "ret",
            "memcmp:",
            "bcmp:",
            "xor eax, eax",
            "xor ecx, ecx",
            "2: cmp rcx, rdx",
            "je 3f",
            "movzx eax, byte ptr [rdi + rcx]",
            "movzx r8d, byte ptr [rsi + rcx]",
            "inc rcx",
            "sub eax, r8d",
            "jz 2b",
            "3: ret",
            "strlen:",
            "mov rax, -1",
            "2: inc rax",
            "cmp byte ptr [rdi + rax], 0",
            "jne 2b",
            "ret",
        );
    };
}
