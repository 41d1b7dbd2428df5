#!/usr/bin/env node
import { createRequire } from 'node:module'
import { Command } from 'commander'
import { messageOf } from '../../engine/events.js'
import { addCheck } from './check.js'
import { addConsole } from './console.js'
import { addGateway } from './gateway.js'
import { addKeys } from './keys.js'
import { requireStore } from './options.js'
import { addReconcile } from './reconcile.js'
import { addReport } from './report.js'
import { addStore } from './store.js'
import { printable } from './terminal.js'

const { version } = createRequire(import.meta.url)('../../../package.json')
const program = new Command('unavez')
  .description('The idempotency layer for APIs that move money')
  .version(version)
  // After a command, --version is that command's own.
  .enablePositionalOptions()
  .showHelpAfterError('Add --help to see the options.')
  .hook('preAction', (_program, command) => requireStore(command))

addGateway(program)
addStore(program)
addKeys(program)
addReconcile(program)
addReport(program)
addConsole(program)
addCheck(program)
program
  .command('migrations')
  .description("print the PostgreSQL store's schema as SQL")
  .option('--from <version>', 'the version that the database has', '0')
  .action(async ({ from }: { from: string }) => {
    if (!/^\d+$/.test(from)) throw new Error('--from is not a version: write a whole number')
    process.stdout.write((await import('../../stores/postgres/schema.js')).postgresMigrations(Number(from)))
  })

// `| head` closes the pipe early. That ends a listing, but must not cut short a change to many keys.
process.stdout.on('error', () => {
  const [group, command] = program.args
  if (group === 'report' || (group === 'keys' && command === 'list')) process.exit()
})

try {
  await program.parseAsync()
} catch (error) {
  for (const line of messageOf(error).split('\n')) console.error(`unavez: ${printable(line)}`)
  process.exit(process.exitCode || 1)
}
