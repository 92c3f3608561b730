//! `byway completions`.

use crate::{BYWAY, assert_has, byway, command, run};

#[test]
fn bash_completes_a_command_and_an_option() {
    let script = r#"eval "$("$0" completions BASH)"
        COMP_WORDS=(byway be) COMP_CWORD=1; _byway byway be byway; echo "${COMPREPLY[@]}"
        COMP_WORDS=(byway bench --reg) COMP_CWORD=2; _byway byway --reg bench; echo "${COMPREPLY[@]}""#;
    let completed = run(command("bash", &[]).args(["-c", script, BYWAY])).expect(0).stdout;
    assert_eq!(completed, "bench\n--registered\n");
}

#[test]
fn an_unknown_shell_gets_the_choices() {
    assert_has(&byway("completions csh", &[]).expect(2).stderr, &["bash", "fish", "zsh"]);
}
