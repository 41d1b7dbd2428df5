/** `unavez reconcile`: checks a provider's statement against the store. */
import type { Command } from 'commander'
import { createParts } from '../../engine/parts.js'
import { nameOf, type Row } from '../../engine/storage/store.js'
import { openStore } from '../../stores/open.js'
import { checkSignature } from '../keys/changes.js'
import { createKeys } from '../keys/keys.js'
import { AGAINST_IDS, AGAINST_KEY, type Against, againstLabel, type Result } from '../statement/findings.js'
import { Statement } from '../statement/statement.js'
import { runBatch } from './keys-batch.js'
import { type Flags, filterOf, reportUnreadable, signatureOf } from './keys-flags.js'
import { collect, secretsFromEnvironment, storeOption, wholeNumber } from './options.js'
import { BodyTemplate } from './statement-body.js'
import { changesFor, type Settling } from './statement-changes.js'
import { readStatement, refuseRewrittenIds, type Selection, selectionIn } from './statement-file.js'
import { counted, Progress, printableJson, table } from './terminal.js'

interface ReconcileFlags extends Pick<Flags, 'store' | 'tenant' | 'json' | 'by' | 'status' | 'dryRun' | 'yes'> {
  readonly match: string
  readonly paid: string[]
  readonly against?: string
  readonly settle?: true
  readonly body?: string
  readonly reason?: string
}

/** The worst come first. */
const MEANINGS: Record<Result, string> = {
  'paid-twice': 'several lines pay one effect',
  contradicts: 'we say that it had no effect, was rejected, or went on under a new id',
  settles: 'we hold it in doubt',
  ambiguous: 'several effects match',
  'not-ours': 'no effect matches',
  agrees: 'we say so too',
}
const MOST_LINES_SHOWN = 20
const JSON_PIECE = 64 * 1024

export function addReconcile(program: Command): void {
  program
    .command('reconcile <file>')
    .description("check a provider's statement against the store, and settle the doubts that it answers")
    .addOption(storeOption())
    .requiredOption('--match <column>', "the column that has an operation id, a step's id or a reference")
    .requiredOption('--paid <column=values>', 'the lines that count, as in Type=Settled,Paid (repeatable)', collect)
    .option('--against <what>', 'compare --match with key or label:NAME instead')
    .option('--tenant <name>', 'only the keys of this tenant')
    .option('--json', 'print one JSON array, with each line that counts')
    .option('--settle', 'settle each doubt as executed, and mark each contradiction')
    .option('--status <n>', "of the response that a route's retries get")
    .option('--body <text>', `that response's body, or a value, as in '{"id":"{{COLUMN}}"}'`)
    .option('--reason <text>', "why; it stays in each key's history. Default the file and the line")
    .option('--by <name>', 'who; default your user name')
    .option('--dry-run', 'show what --settle would do, and change nothing')
    .option('--yes', 'settle without asking')
    .action(reconcile)
}

async function reconcile(file: string, flags: ReconcileFlags): Promise<void> {
  const match = flags.match.trim()
  if (!match) throw new Error('--match is blank: name the column that has the id')
  const [paid, settling, { tenant }] = [selectionsIn(flags.paid), settlingOf(file, flags), filterOf(flags)]
  const statement = new Statement(againstIn(flags.against))
  const store = await openStore(flags.store, { create: false, isCommand: true })
  try {
    // Faults reach the terminal as this command's own errors.
    const options = { secrets: secretsFromEnvironment(), logger: { info() {}, warn() {}, error() {} } }
    const parts = createParts({ ...options, store: store.forOperator ?? store, storeTimeout: '1m' })
    const others = await readStatement(file, { match, paid, kept: settling?.body?.columns ?? [] }, statement)

    const progress = new Progress()
    const damaged = new Set<string>()
    const onDamage = (row: Row): void => {
      if (!damaged.has(nameOf(row))) reportUnreadable(row)
      damaged.add(nameOf(row))
    }
    await statement
      .compare(parts, { tenant, onDamage, onProgress: (text) => progress.show(text) })
      .finally(() => progress.end())
    refuseRewrittenIds(file, match, statement)

    const counts = statement.counts()
    if (counts.get('paid-twice') || counts.get('contradicts')) process.exitCode = 1
    if (flags.json) await printJson(statement)
    else console.log(summaryOf(statement, others, settling !== undefined))
    if (!settling) return

    const keys = createKeys({ ...options, store })
    const entries = changesFor(keys, parts, statement, settling)
    // With --json, standard output is for the lines alone.
    const print = flags.json ? console.error : console.log
    if (entries.length === 0) print('There is nothing to settle or to mark.')
    else await runBatch(keys, entries, { dryRun: flags.dryRun, yes: flags.yes, print })
  } finally {
    await store.close()
  }
}

function selectionsIn(flags: readonly string[]): Selection[] {
  const selections = flags.map(selectionIn)
  if (new Set(selections.map(({ column }) => column.toLowerCase())).size === selections.length) return selections
  throw new Error('--paid names one column twice: put commas between its values, as in Type=Settled,Paid')
}

function againstIn(flag: string | undefined): Against {
  if (flag === undefined) return AGAINST_IDS
  if (flag === 'key') return AGAINST_KEY
  const [, name] = /^label:(.+)$/s.exec(flag) ?? []
  if (name) return againstLabel(name)
  throw new Error(`--against is ${JSON.stringify(flag)}: write key or label:NAME, or leave it out to compare ids`)
}

function settlingOf(file: string, flags: ReconcileFlags): Settling | undefined {
  const { status, body, reason } = flags
  if (!flags.settle) {
    if (status === undefined && body === undefined) return undefined
    throw new Error('--status and --body make the result of a verdict: add --settle, and --dry-run to change nothing')
  }
  return {
    file,
    by: checkSignature(signatureOf({ ...flags, reason: reason ?? 'A statement' })).by,
    reason: reason?.trim(),
    status: status === undefined ? undefined : wholeNumber('--status', status, 200, 599),
    body: body === undefined ? undefined : new BodyTemplate(body),
  }
}

async function printJson(statement: Statement): Promise<void> {
  let [text, separator] = ['[', '']
  for (const { line, match, effect, result } of statement.paidLines()) {
    const { tenant = null, key = null, step = null } = effect ?? {}
    text += `${separator}\n${printableJson({ line, match, tenant, key, step, result })}`
    separator = ','
    if (text.length < JSON_PIECE) continue
    // A slow reader must not make the output pile up here.
    await new Promise((resolve) => process.stdout.write(text, resolve))
    text = ''
  }
  await new Promise((resolve) => process.stdout.write(`${text}\n]\n`, resolve))
}

function summaryOf(statement: Statement, others: number, settles: boolean): string {
  const counts = statement.counts()
  const results = Object.keys(MEANINGS) as Result[]
  const totals = results.map((result) => [result, (counts.get(result) ?? 0).toLocaleString('en'), MEANINGS[result]])
  const listed = results.filter((result) => result !== 'agrees')
  const rows = listed.flatMap((result) => firstRowsOf(statement, result))
  const more = listed.reduce((sum, result) => sum + (counts.get(result) ?? 0), 0) - rows.length
  const hasNews = counts.get('paid-twice') || counts.get('contradicts') || counts.get('settles')
  return [
    rows.length > 0 && table([['LINE', 'RESULT', 'MATCH', 'TENANT', 'KEY', 'STEP'], ...rows]),
    more > 0 && `…and ${more.toLocaleString('en')} more. --json lists them all.`,
    rows.length > 0 && '',
    `${counted(statement.length, 'paid line')}, and ${counted(others, 'other line')}:`,
    table(totals),
    !settles && `Nothing was changed.${hasNews ? ' --settle settles the doubts, and marks the contradictions.' : ''}`,
    settles && '',
  ]
    .filter((line) => line !== false)
    .join('\n')
}

function firstRowsOf(statement: Statement, wanted: Result): string[][] {
  const rows: string[][] = []
  for (const { line, result, match, effect } of statement.paidLines((result) => result === wanted)) {
    const row = [`${line}`, result, match, effect?.tenant ?? '', effect?.key ?? '', effect?.step ?? '']
    if (rows.push(row) === MOST_LINES_SHOWN) break
  }
  return rows
}
