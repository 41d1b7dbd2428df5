import { userInfo } from 'node:os'
import type { Command } from 'commander'
import { remedyFor, type StopCause } from '../../engine/storage/store.js'
import { type DurableStore, NoStoreError, type OpenOptions, type StoreStatus } from '../../stores/kit/index.js'
import { dateOf } from '../../stores/kit/state.js'
import { unfinishedOperations } from '../../stores/kit/stopping.js'
import { openStore, sqliteFileIn } from '../../stores/open.js'
import { storeOption } from './options.js'
import { addCopyAndBackup, QUIET } from './store-copy.js'
import { printable, printableJson } from './terminal.js'

type Standing = 'serving' | 'pausing' | StopCause

interface Flags {
  readonly store: string
  readonly json?: true
  readonly reason: string
  readonly by?: string
  readonly restored?: true
  readonly otherStoreIsGone?: true
  readonly originalNeverResumed?: true
}

/** An upgrade tells of its progress in warnings. A pause does too, which these commands print themselves. */
const UPGRADING: OpenOptions = {
  mayUpgrade: true,
  logger: { ...QUIET, warn: (fields, message) => 'upgrade' in fields && console.error(message) },
}

export function addStore(program: Command): void {
  const group = program
    .command('store')
    .description('create, pause, copy or back up a store, see its state, or accept a loss')
  const command = (name: string, description: string): Command =>
    group.command(name).description(description).addOption(storeOption()).option('--json', 'print JSON')

  command('init', 'create a store for a new service, or upgrade the one that is there').action(async (flags: Flags) => {
    await report(await openOrCreate(flags), flags)
  })
  command('status', "show a store's identity, and exit with 1 unless it serves").action(async (flags: Flags) => {
    await report(await open(flags), flags)
  })
  command('pause', 'refuse new work, let running work save, and then end all writes').action(async (flags: Flags) => {
    let shown = 0
    function onWait(running: number): void {
      if (running !== shown) console.error(`Waiting for ${running} running ${running === 1 ? 'key' : 'keys'}.`)
      shown = running
    }
    await report(await open(flags, UPGRADING), flags, (store) => store.pause({ onWait }), 'paused')
  })
  command('resume', 'let a paused store serve again')
    .option(
      '--original-never-resumed',
      'for a restored copy: the store that it came from has not served since the pause',
    )
    .action(async (flags: Flags) => {
      await report(await open(flags), flags, async (store) => {
        const { stopped } = await store.status()
        await store.resume({ originalNeverResumed: flags.originalNeverResumed })
        if (stopped && !flags.json) console.log(`Ended the pause of ${dateOf(stopped.at)}.`)
      })
    })
  command('accept-loss', 'let a stopped store serve again; the keys that it has forgotten will run as new ones')
    .requiredOption('--reason <text>', 'what was lost, and what was done about it; it stays in the store')
    .option('--by <name>', 'who; default your user name')
    .option('--restored', 'for a store that is not stopped: it has been restored or replaced, and lacks writes')
    .option('--other-store-is-gone', 'after "store copy": the other store of that copy will never serve again')
    .action(async (flags: Flags) => {
      const { restored, otherStoreIsGone, json } = flags
      const reason = flags.reason.trim()
      if (!reason) throw new Error('--reason is blank: say what was lost, and what was done about it')
      const by = flags.by?.trim() || (process.env.SUDO_USER ?? userInfo().username)
      await report(await open(flags), flags, async (store) => {
        const accepted = await store.acceptLoss({ by, reason, restored, otherStoreIsGone })
        if (!json) console.log(`This puts ${unfinishedOperations(accepted.operationsInDoubt)} in doubt.`)
        return accepted
      })
    })
  addCopyAndBackup(group)
}

function open({ store: url }: Flags, options: OpenOptions = {}): Promise<DurableStore> {
  return openStore(url, { logger: QUIET, isCommand: true, ...options })
}

async function openOrCreate(flags: Flags): Promise<DurableStore> {
  try {
    return await open(flags, { ...UPGRADING, needsOwnFile: true })
  } catch (error) {
    if (!(error instanceof NoStoreError)) throw error
    const store = await open(flags, { create: true })
    if (!flags.json) console.log('There was no store here, so a new, empty one was created.')
    return store
  }
}

/** Runs `change`, prints the store's status, and fails unless that is `wanted`. What `change` returns joins the JSON. */
async function report(
  store: DurableStore,
  flags: Flags,
  change?: (store: DurableStore) => Promise<unknown>,
  wanted: Standing = 'serving',
): Promise<void> {
  try {
    const outcome = await change?.(store)
    const status = await store.status()
    // A store is not ready in a file that the service would refuse.
    if (standingOf(status) === 'serving' && sqliteFileIn(flags.store))
      await (await open(flags, { needsOwnFile: true })).close()
    const lines = statusLines(status).map(printable).join('\n')
    console.log(flags.json ? printableJson(Object.assign(statusJson(status), outcome), 2) : lines)
    if (standingOf(status) !== wanted) process.exitCode = 1
  } finally {
    await store.close()
  }
}

function standingOf({ stopped, pausingSince }: StoreStatus): Standing {
  return stopped?.cause ?? (pausingSince === undefined ? 'serving' : 'pausing')
}

function statusJson(status: StoreStatus): object {
  const { id, stopped, pausingSince, isPausedCopy, accepted, expiryHeldUntil } = status
  return {
    id,
    status: standingOf(status),
    stopped: stopped ? { ...stopped, at: dateOf(stopped.at) } : null,
    pausingSince: pausingSince ? dateOf(pausingSince) : null,
    isPausedCopy,
    accepted: accepted ? { ...accepted, at: dateOf(accepted.at) } : null,
    expiryHeldUntil: expiryHeldUntil ? dateOf(expiryHeldUntil) : null,
  }
}

function statusLines(status: StoreStatus): string[] {
  const { accepted, expiryHeldUntil } = status
  const lines = standingLines(status)
  if (accepted) lines.push(`${accepted.by} accepted a loss at ${dateOf(accepted.at)}: ${accepted.reason}`)
  if (expiryHeldUntil)
    lines.push(`No key expires until ${dateOf(expiryHeldUntil)}, after a time when nobody saw its clock.`)
  return lines
}

function standingLines({ id, stopped, pausingSince, isPausedCopy }: StoreStatus): string[] {
  // An emptied store has lost its id too.
  const name = id ? `Store ${id}` : 'The store'
  if (pausingSince !== undefined) {
    return [
      `${name} has been pausing since ${dateOf(pausingSince)}: it takes no new work, and running work may still save.`,
      '"npx unavez store pause" finishes that, and "npx unavez store resume" calls it off.',
    ]
  }
  if (!stopped) return [`${name} is ready.`]
  const { cause, at, detail } = stopped
  if (cause !== 'paused') return [`${name} has been stopped since ${dateOf(at)}, because ${detail}.`, remedyFor(cause)]
  const advice = isPausedCopy
    ? 'This is a restored copy. If the original has not served since, run "store resume" with --original-never-resumed. Otherwise it is a loss.'
    : remedyFor(cause)
  return [`${name} has been paused since ${dateOf(at)}. Nothing writes to it.`, advice]
}
