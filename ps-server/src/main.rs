//! The `sparsewire` command.

fn main() -> std::process::ExitCode {
    sparsewire_server::cli::run(std::env::args_os()).into()
}
