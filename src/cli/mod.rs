//! The command line.

mod bench;
mod certs;
mod config_file;
mod cuts;
mod doctor;
mod enroll;
mod estimate;
mod flags;
mod kubeconfig;
mod logging;
mod preflight;
mod relay;
mod reload;
mod replicas;
mod serve;
mod status;
mod switch;
mod table;
mod top;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::runtime::Builder;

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
    Serve(Box<serve::Args>),
    /// Carry one node's agents to the proxy, or to the apiservers while it is away
    Relay(Box<relay::Args>),
    /// Point new agent pods at their node's relay, or give them back
    Enroll(Box<enroll::Args>),
    /// Send every agent to the apiservers at once
    Off(Box<switch::Args>),
    /// Bring the agents back to the proxy
    On(Box<switch::Args>),
    /// Check that an upgrade's image works with its settings
    Preflight(Box<preflight::Args>),
    /// Write a kubeconfig that points at the proxy
    Kubeconfig(Box<kubeconfig::Args>),
    /// Issue a serving certificate that agents trust
    Certs(Box<certs::Args>),
    /// Check a deployment, and say how to fix what is wrong
    Doctor(Box<doctor::Args>),
    /// Show what a running proxy is doing
    Status(Box<status::Args>),
    /// Show who is sending the most, on all replicas together
    Top(Box<top::Args>),
    /// Say from an audit log what the proxy would save
    Estimate(Box<estimate::Args>),
    /// Measure simulated agents, direct and through a proxy
    Bench(Box<bench::Args>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Runs the program with the process's arguments.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads our output has seen enough, as `head` does.
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn run() -> Result<()> {
    crate::tls::files::install_provider();
    let command = match parse() {
        Ok(cli) => cli.command,
        // clap prints its own errors and the help, and chooses their exit codes.
        Err(error) => error.downcast::<clap::Error>()?.exit(),
    };
    // These two do little, and a thread for each core of a large node would only cost memory.
    let mut runtime = match command {
        Command::Relay(_) | Command::Enroll(_) => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Serve(args) => serve::run(*args).await,
            Command::Relay(args) => relay::run(*args).await,
            Command::Enroll(args) => enroll::run(*args).await,
            Command::Off(args) => switch::off(*args).await,
            Command::On(args) => switch::on(*args).await,
            Command::Preflight(args) => preflight::run(*args).await,
            Command::Kubeconfig(args) => kubeconfig::run(*args).await,
            Command::Certs(args) => certs::run(*args).await,
            Command::Doctor(args) => doctor::run(*args).await,
            Command::Status(args) => status::run(*args).await,
            Command::Top(args) => top::run(*args).await,
            Command::Estimate(args) => estimate::run(*args).await,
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
    let command = change_settings(Cli::command(), config_file::with_variables);
    let mut cli = Cli::from_arg_matches(&command.clone().try_get_matches()?)?;
    let Some(path) = cli.flags().and_then(|flags| flags.config.clone()) else { return Ok(cli) };

    let file = match config_file::ConfigFile::read(&path) {
        Ok(file) => file,
        Err(problem) => {
            // In a replica's pod, `doctor` reports a broken file among its other findings.
            if let Command::Doctor(args) = &mut cli.command
                && args.published_files().is_some()
            {
                args.config_problem = Some(problem);
                return Ok(cli);
            }
            return Err(problem);
        }
    };
    let matches = change_settings(command, |serve| file.as_defaults_of(serve)).try_get_matches()?;
    let mut cli = Cli::from_arg_matches(&matches)?;
    if let (Some(flags), Some((_, matches))) = (cli.flags(), matches.subcommand()) {
        flags.user_limits = file.user_limits;
        flags.rules = file.rules;
        flags.file_is_empty = file.is_empty;
        flags.words = config_file::words_by_flag(matches);
    }
    Ok(cli)
}

/// Applies `change` to each command that takes the settings of `serve`.
fn change_settings(
    mut command: clap::Command,
    change: impl Fn(clap::Command) -> clap::Command,
) -> clap::Command {
    for name in ["serve", "doctor", "preflight"] {
        command = command.mut_subcommand(name, &change);
    }
    command
}

/// The settings that `serve` makes of some flags.
#[cfg(test)]
pub fn serve_settings(flags: &str) -> Result<crate::app::ProxySettings> {
    let words = ["kube-levee", "serve"].into_iter().chain(flags.split_whitespace());
    anyhow::Context::context(Cli::try_parse_from(words)?.flags(), "not `serve`")?.settings()
}

impl Cli {
    fn flags(&mut self) -> Option<&mut flags::Flags> {
        match &mut self.command {
            Command::Serve(args) => Some(&mut args.flags),
            Command::Doctor(args) => Some(&mut args.serve),
            Command::Preflight(args) => Some(&mut args.serve),
            _ => None,
        }
    }
}
