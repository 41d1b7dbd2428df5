import { type Command, Option } from 'commander'
import { messageOf } from '../../engine/events.js'
import type { KeyInfo } from '../../engine/key-info.js'
import { STATES } from '../../model/record.js'
import { openStore } from '../../stores/open.js'
import { createKeys, type Keys, pagesOf } from '../keys/keys.js'
import { inParallel } from '../keys/parallel.js'
import { cancel, erase, eraseTenant, free, markHandled, markTaken, resolve } from './keys-change.js'
import { addFilterOptions, addVerdictOptions, type Flags, reportUnreadable } from './keys-flags.js'
import { list } from './keys-list.js'
import { show } from './keys-show.js'
import { secretsFromEnvironment, storeOption } from './options.js'
import { printable } from './terminal.js'

type Run = (keys: Keys, flags: Flags, argument: string | undefined) => Promise<void>

export function addKeys(program: Command): void {
  const group = program.command('keys').description('list, show, settle, cancel and erase keys')
  const onStore = (usage: string, description: string, run: Run): Command =>
    group
      .command(usage)
      .description(description)
      .addOption(storeOption())
      .action(async function (this: Command) {
        const flags = this.opts<Flags>()
        const store = await openStore(flags.store, { create: false, isCommand: true })
        // Faults reach the terminal as this command's own errors.
        const logger = { info() {}, warn() {}, error() {} }
        const keys = createKeys({ store, secrets: secretsFromEnvironment(), logger })
        await run(keys, flags, this.args[0]).finally(() => store.close())
      })
  const command = (usage: string, description: string, run: Run): Command =>
    onStore(usage, description, run).option('--tenant <name>', 'whose key it is')

  addFilterOptions(command('list', 'list keys; open ones come oldest first', list))
    .addOption(
      new Option('--state <state>', 'only these; open is running, unknown, paused and waiting').choices([
        ...STATES,
        'open',
      ]),
    )
    .option('--key <key>', 'this key, under any tenant')
    .option('--operation <id>', "with this operation id, step's id or reference")
    .option('--contradicted', 'that may have run twice or missed a signal, and that nobody has marked as handled')
    .option('--search <text>', "with this text in the key, tenant, path, operation id, a step's id or a label")
    .option('--limit <n>', 'default 100 for the table, and all for JSON and CSV')
    .option('--after <cursor>', 'go on from an earlier page')
    .option('--json', 'print one JSON array')
    .addOption(new Option('--csv', 'print CSV, with a column for each label').conflicts('json'))
    .addOption(
      new Option('--worksheet', 'print the unknown keys as CSV to fill in for "resolve --from-csv"').conflicts([
        'json',
        'csv',
      ]),
    )
  command('show <key>', 'show a key, its steps, its signals, its history and its response', show).option(
    '--json',
    'print JSON',
  )

  const resolving = command('resolve [key]', 'settle an unknown key or step, or many by a filter or a file', resolve)
  addVerdictOptions(resolving)
  addFilterOptions(forMany(signed(resolving)))
    .option('--all', 'every unknown key')
    .option('--from-csv <file>', 'a file with the columns tenant, key, outcome, status and body')
  signed(command('cancel <key>', 'call a key off, so that it never runs again', cancel))
    .option('--undo', 'undo its finished steps')
    // As the negation of --undo, the later of the two would win.
    .addOption(
      Object.assign(new Option('--no-undo', 'undo nothing: it was put right by hand'), { negate: false }).conflicts(
        'undo',
      ),
    )
    .option('--dry-run', 'show what would happen, and change nothing')
  addFilterOptions(
    forMany(signed(command('free [key]', 'force free a key that a stray 4xx completed, or many by a filter', free))),
  ).option('--status <n>', 'the 4xx that completed it; a filter needs this')
  forMany(signed(command('mark-taken [key]', 'refuse every request with a key that the store forgot', markTaken)))
    .option('--from-csv <file>', 'a file with the columns tenant and key')
    .option('--retention <duration>', 'for how long; default 90d')
  signed(command('mark-handled <key>', 'take a key off the list of contradicted ones; it frees nothing', markHandled))

  signed(command('erase <key>', 'remove the stored response and labels; the key stays taken', erase))
  forMany(signed(onStore('erase-tenant <name>', "erase all of a tenant's keys; they stay taken", eraseTenant)))
  command('reencrypt', 'encrypt every stored response, value and input with the first of UNAVEZ_SECRETS', reencrypt)
}

function signed(command: Command): Command {
  return command
    .requiredOption('--reason <text>', "why; it stays in the key's history")
    .option('--by <name>', 'who; default your user name')
    .option('--json', 'print the result as JSON')
}

function forMany(command: Command): Command {
  return command
    .option('--dry-run', 'show what would happen, and change nothing')
    .option('--yes', 'go ahead without asking')
}

async function reencrypt(keys: Keys, { tenant }: Flags): Promise<void> {
  if (secretsFromEnvironment().length === 0)
    throw new Error('Set UNAVEZ_SECRETS to the new secret, a comma, and the old ones')
  let [done, left] = [0, 0]
  const move = async (key: KeyInfo): Promise<void> => {
    const problem = await keys
      .reencrypt(key)
      .then((change) => !change.done && change.refusal === 'running' && 'it is running', messageOf)
    if (!problem) return void done++
    left++
    console.error(printable(`unavez: key ${key.key}, tenant ${key.tenant}: ${problem}`))
  }
  for await (const page of pagesOf(keys, { tenant })) {
    page.unreadable.forEach(reportUnreadable)
    await inParallel(page.keys, move)
  }
  console.log(`${done} keys now use the first secret.`)
  if (left > 0) throw new Error(`${left} keys do not. Keep the old secrets, and run this again.`)
}
