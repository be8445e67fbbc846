//! The command line.

mod bench;
mod config_file;
mod flags;
mod kubeconfig;
mod serve;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// A load-shedding proxy for the Kubernetes API
#[derive(Debug, Parser)]
#[command(name = "kube-levee", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the proxy
    Serve(Box<flags::Flags>),
    /// Write a kubeconfig that points at the proxy
    Kubeconfig(Box<kubeconfig::Args>),
    /// Measure simulated agents, direct and through a proxy
    Bench(Box<bench::Args>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Runs the program with the process's arguments.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as `head` does.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    // kube builds its TLS settings on the process's default.
    drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
    let Cli { command } = parse()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Serve(flags) => serve::run(*flags).await,
            Command::Kubeconfig(args) => kubeconfig::run(*args).await,
            Command::Bench(args) => bench::run(*args).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "kube-levee", &mut script);
                Ok(io::stdout().write_all(&script)?)
            }
        }
    });
    // A name lookup or a credential plugin may still be blocking a thread.
    runtime.shutdown_background();
    result
}

/// A flag beats a variable, which beats the file: the file's values become the flags' defaults.
fn parse() -> Result<Cli> {
    let command = Cli::command().mut_subcommand("serve", config_file::with_variables);
    let cli = Cli::from_arg_matches(&command.clone().get_matches())?;
    let Command::Serve(flags) = &cli.command else { return Ok(cli) };
    let Some(path) = &flags.config else { return Ok(cli) };

    let file = config_file::ConfigFile::read(path)?;
    let command = command.mut_subcommand("serve", |serve| file.as_defaults_of(serve));
    let mut cli = Cli::from_arg_matches(&command.get_matches())?;
    if let Command::Serve(flags) = &mut cli.command {
        flags.user_limits = file.user_limits;
    }
    Ok(cli)
}
