import { once } from 'node:events'
import { userInfo } from 'node:os'
import { type Command, Option } from 'commander'
import { toMilliseconds } from '../core/duration.js'
import { messageOf } from '../core/events.js'
import type { KeyInfo } from '../core/key-info.js'
import { STATES } from '../core/model/record.js'
import type { KeyId } from '../core/storage/store.js'
import { createKeys, type KeyChange, type KeyFilter, type Keys, type Signature } from '../keys/keys.js'
import { type KeyJson, keyDetail, keyJson } from '../operator/present.js'
import { refusalText, settleKey, whatFollows } from '../operator/settle.js'
import { pagesOf } from '../operator/summary.js'
import { openStore } from '../stores/open.js'
import { keysCsv, keysTable, keyText } from './keys-output.js'
import { addVerdictOptions, SPELLING, type VerdictFlags, verdictOf } from './keys-verdict.js'
import { collect, secretsFromEnvironment, storeOption, wholeNumber } from './options.js'
import { printable, printableJson } from './terminal.js'

interface Flags extends Omit<KeyFilter, 'limit' | 'labels'>, VerdictFlags {
  readonly store: string
  readonly json?: true
  readonly csv?: true
  readonly label?: string[]
  readonly limit?: string
  readonly by?: string
  readonly reason: string
}

export function addKeys(program: Command): void {
  const group = program.command('keys').description('list, show, settle and erase keys')
  const command = (
    usage: string,
    description: string,
    action: (keys: Keys, flags: Flags, key: string) => Promise<void>,
  ): Command =>
    group
      .command(usage)
      .description(description)
      .addOption(storeOption())
      .option('--tenant <name>', 'whose key it is')
      .action(async function (this: Command) {
        const flags = this.opts<Flags>()
        const store = await openStore(flags.store, { create: false })
        // Faults reach the terminal as this command's own errors.
        const logger = { info() {}, warn() {}, error() {} }
        await action(
          createKeys({ store, secrets: secretsFromEnvironment(), logger }),
          flags,
          this.args[0] ?? '',
        ).finally(() => store.close())
      })
  const signed = (changing: Command): Command =>
    changing
      .requiredOption('--reason <text>', "why; it stays in the key's history")
      .option('--by <name>', 'who; default your user name')
      .option('--json', 'print the key as JSON')

  command('list', 'list keys; running, unknown and paused ones come oldest first', list)
    .addOption(
      new Option('--state <state>', 'only these; open is running, unknown and paused').choices([...STATES, 'open']),
    )
    .option('--key <key>', 'this key, under any tenant')
    .option('--label <name=value>', 'with this label (repeatable)', collect)
    .option('--search <text>', "with this text in the key, tenant, operation id, a step's id or a label")
    .option('--older-than <duration>', 'claimed longer ago, as in 15m')
    .option('--newer-than <duration>', 'claimed more recently')
    .option('--limit <n>', 'default 100 for the table, and all for JSON and CSV')
    .option('--after <cursor>', 'go on from an earlier page')
    .option('--json', 'print one JSON array')
    .addOption(new Option('--csv', 'print CSV, with a column for each label').conflicts('json'))
  command('show <key>', 'show a key, its steps, its history and its response', show).option('--json', 'print JSON')
  addVerdictOptions(signed(command('resolve <key>', 'settle an unknown key, or its step that is in doubt', resolve)))
  signed(command('erase <key>', 'remove the stored response and labels; the key stays taken', erase))
  command('reencrypt', 'encrypt every stored response, value and input with the first of UNAVEZ_SECRETS', reencrypt)
}

async function list(keys: Keys, flags: Flags): Promise<void> {
  const limit = flags.limit ? wholeNumber('--limit', flags.limit, 1, 1e9) : flags.json || flags.csv ? Infinity : 100
  if (flags.olderThan) toMilliseconds('--older-than', flags.olderThan, 0)
  if (flags.newerThan) toMilliseconds('--newer-than', flags.newerThan, 0)
  if (flags.label?.some((label) => !label.includes('='))) throw new Error('--label needs a value: write name=value')
  const labels = Object.fromEntries((flags.label ?? []).map((label) => label.split(/=(.*)/s, 2)))
  const found: KeyJson[] = []
  let after: string | undefined
  let count = 0
  for await (const page of pagesOf(keys, { ...flags, labels, limit })) {
    page.unreadable.forEach(reportUnreadable)
    for (const key of page.keys.map(keyJson)) {
      if (flags.json) await write(`${count === 0 ? '[' : ','}\n${printableJson(key)}`)
      else found.push(key)
      count++
    }
    after = page.next
  }

  if (flags.json) await write(count === 0 ? '[]\n' : '\n]\n')
  else if (flags.csv) for (const line of keysCsv(found)) await write(line)
  else console.log(count === 0 ? 'No keys match.' : keysTable(found))
  if (after !== undefined) console.error(`There may be more. Add: --after ${after}`)
}

async function show(keys: Keys, { tenant, json }: Flags, name: string): Promise<void> {
  const found = await find(keys, name, tenant)
  const [key, other] = found
  if (!key) throw new Error(`There is no key ${name}${tenant ? ` for tenant ${tenant}` : ''}. It may have expired.`)
  if (other)
    throw new Error(
      `Several tenants have this key. Add --tenant with one of: ${found.map((one) => one.tenant).join(', ')}`,
    )
  const detail = await keyDetail(keys, key)
  console.log(json ? printableJson(detail, 2) : keyText(detail))
}

async function resolve(keys: Keys, flags: Flags, key: string): Promise<void> {
  const verdict = verdictOf(flags)
  const { force, step } = flags
  const options = { ...signatureOf(flags), force, step }
  const change = await settleKey(keys, await idOf(keys, flags, key), verdict, options, SPELLING)
  report(change, flags, (settled) => whatFollows(settled, verdict.outcome, step))
}

async function erase(keys: Keys, flags: Flags, key: string): Promise<void> {
  const change = await keys.erase(await idOf(keys, flags, key), signatureOf(flags))
  report(change, flags, ({ state, steps, attempt }) => {
    const erased = 'Erased the response and the labels. The key keeps its state.'
    if (state === 'released' || (steps.length === 0 && !attempt?.isDefined)) return erased
    const kept = attempt?.isDefined ? "input and its steps' values" : "steps' values"
    return `${erased} Its ${kept} stay until it completes, because it needs them to resume.`
  })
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
    for (let at = 0; at < page.keys.length; at += 64) await Promise.all(page.keys.slice(at, at + 64).map(move))
  }
  console.log(`${done} keys now use the first secret.`)
  if (left > 0) throw new Error(`${left} keys do not. Keep the old secrets, and run this again.`)
}

function signatureOf({ by, reason }: Flags): Signature {
  return { by: by ?? process.env.SUDO_USER ?? userInfo().username, reason }
}

async function find(keys: Keys, key: string, tenant: string | undefined): Promise<KeyInfo[]> {
  if (tenant !== undefined) return [await keys.get({ tenant, key })].filter((found) => found !== undefined)
  const found: KeyInfo[] = []
  for await (const page of pagesOf(keys, { key })) {
    page.unreadable.forEach(reportUnreadable)
    found.push(...page.keys)
  }
  return found
}

/** A change names its tenant, so that it cannot land on another's payment. */
async function idOf(keys: Keys, { tenant }: Flags, key: string): Promise<KeyId> {
  if (tenant !== undefined) return { tenant, key }
  const tenants = (await find(keys, key, undefined)).map((found) => found.tenant)
  throw new Error(
    `Add --tenant. ${tenants.length > 0 ? `This key belongs to: ${tenants.join(', ')}` : 'No tenant has this key.'}`,
  )
}

function report(change: KeyChange, { json }: Flags, follows: (key: KeyInfo) => string): void {
  if (!change.done) throw new Error(refusalText(change, SPELLING))
  console.log(json ? printableJson(keyJson(change.key), 2) : printable(follows(change.key)))
}

function reportUnreadable({ tenant, key }: KeyId): void {
  console.error(printable(`unavez: the record of key ${key}, tenant ${tenant}, cannot be read`))
  process.exitCode = 1
}

async function write(text: string): Promise<void> {
  if (!process.stdout.write(text)) await once(process.stdout, 'drain')
}
