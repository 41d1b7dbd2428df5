import { userInfo } from 'node:os'
import type { Command } from 'commander'
import { remedyFor } from '../core/storage/store.js'
import { type DurableStore, NoStoreError, type StoreStatus } from '../stores/kit/index.js'
import { openStore } from '../stores/open.js'
import { storeOption } from './options.js'
import { addCopyAndBackup, QUIET as logger } from './store-copy.js'
import { printable, printableJson } from './terminal.js'

interface Flags {
  readonly store: string
  readonly json?: true
  readonly reason: string
  readonly by?: string
  readonly otherStoreIsGone?: true
}

export function addStore(program: Command): void {
  const group = program.command('store').description('create, copy or back up a store, see its state, or accept a loss')
  const command = (name: string, description: string): Command =>
    group.command(name).description(description).addOption(storeOption()).option('--json', 'print JSON')

  command('init', 'create a store for a new service, or migrate the one that is there').action(async (flags: Flags) => {
    await report(await openOrCreate(flags), flags)
  })
  command('status', "show a store's identity, and exit with 1 if it is stopped").action(async (flags: Flags) => {
    await report(await openStore(flags.store, { create: false, logger, isCommand: true }), flags)
  })
  command('accept-loss', 'let a stopped store serve again; the keys that it has forgotten will run as new ones')
    .requiredOption('--reason <text>', 'what was lost, and what was done about it; it stays in the store')
    .option('--by <name>', 'who; default your user name')
    .option('--other-store-is-gone', 'after "store copy": the other store of that copy will never serve again')
    .action(async (flags: Flags) => {
      const reason = flags.reason.trim()
      if (!reason) throw new Error('--reason is blank: say what was lost, and what was done about it')
      const by = flags.by?.trim() || (process.env.SUDO_USER ?? userInfo().username)
      // A deleted file or a flushed Redis has left no store to accept the loss in.
      const store = await openOrCreate(flags)
      await store.acceptLoss({ by, reason, otherStoreIsGone: flags.otherStoreIsGone }).catch(async (error) => {
        await store.close()
        throw error
      })
      await report(store, flags)
    })
  addCopyAndBackup(group)
}

async function openOrCreate({ store: url, json }: Flags): Promise<DurableStore> {
  try {
    return await openStore(url, { create: false, logger, isCommand: true })
  } catch (error) {
    if (!(error instanceof NoStoreError)) throw error
    const store = await openStore(url, { create: true, logger, isCommand: true })
    if (!json) console.log('There was no store here, so a new, empty one was created.')
    return store
  }
}

async function report(store: DurableStore, { json }: Flags): Promise<void> {
  const status = await store.status().finally(() => store.close())
  console.log(json ? printableJson(statusJson(status), 2) : statusLines(status).map(printable).join('\n'))
  if (status.stopped) process.exitCode = 1
}

function statusJson({ id, stopped, accepted, expiryHeldUntil }: StoreStatus): object {
  return {
    id,
    status: stopped?.cause ?? 'serving',
    stopped: stopped ? { ...stopped, at: dateOf(stopped.at) } : null,
    accepted: accepted ? { ...accepted, at: dateOf(accepted.at) } : null,
    expiryHeldUntil: expiryHeldUntil ? dateOf(expiryHeldUntil) : null,
  }
}

function statusLines({ id, stopped, accepted, expiryHeldUntil }: StoreStatus): string[] {
  const lines = stopped
    ? [`Store ${id} has been stopped since ${dateOf(stopped.at)}, because ${stopped.detail}.`, remedyFor(stopped.cause)]
    : [`Store ${id} is ready.`]
  if (accepted) lines.push(`${accepted.by} accepted a loss at ${dateOf(accepted.at)}: ${accepted.reason}`)
  if (expiryHeldUntil)
    lines.push(`No key expires until ${dateOf(expiryHeldUntil)}, after a time when nobody saw its clock.`)
  return lines
}

function dateOf(time: number): string {
  return new Date(time).toISOString()
}
