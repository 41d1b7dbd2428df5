/** `keys erase` and `keys erase-tenant`. */
import type { Keys, TenantErasure } from '../keys/keys.js'
import { confirm, counted, Progress } from './dialogue.js'
import { type Flags, idOf, reportChange, signatureOf } from './keys-flags.js'
import { printable, printableJson } from './terminal.js'

const MOST_NAMES_SHOWN = 20

export async function erase(keys: Keys, flags: Flags, key = ''): Promise<void> {
  const change = await keys.erase(await idOf(keys, flags, key), signatureOf(flags))
  reportChange(change, flags, ({ state, steps, attempt }) => {
    const erased = 'Erased the response and the labels. The key keeps its state.'
    if (state === 'released' || (steps.length === 0 && !attempt?.isDefined)) return erased
    const kept = attempt?.isDefined ? "input and its steps' values" : "steps' values"
    return `${erased} Its ${kept} stay until it completes, because it needs them to resume.`
  })
}

export async function eraseTenant(keys: Keys, flags: Flags, tenant = ''): Promise<void> {
  const planned = await walk(keys, flags, tenant, true)
  if (flags.dryRun) return report(planned, flags, 'would be erased')
  const show = flags.json ? console.error : console.log
  show(reportText(planned, 'will be erased'))
  await confirm(printable(`Erase what the store has of the tenant ${tenant}? It cannot be undone.`), flags.yes)
  const erasure = await walk(keys, flags, tenant, false)
  report(erasure, flags, 'erased')
  if (erasure.running + erasure.resumable + erasure.unreadable > 0) process.exitCode = 1
}

async function walk(keys: Keys, flags: Flags, tenant: string, dryRun: boolean): Promise<TenantErasure> {
  const progress = new Progress()
  const onProgress = ({ read, erased }: TenantErasure): void =>
    progress.show(`Read ${counted(read)}, and ${dryRun ? 'found' : 'erased'} ${erased.toLocaleString('en')}`)
  return keys.eraseTenant(tenant, { ...signatureOf(flags), dryRun, onProgress }).finally(() => progress.end())
}

function report(erasure: TenantErasure, { json }: Flags, fate: string): void {
  console.log(json ? printableJson(erasure, 2) : reportText(erasure, fate))
}

function reportText({ names, erased, empty, running, resumable, unreadable }: TenantErasure, fate: string): string {
  if (names.length === 0) return 'The store has no key of this tenant. Check the name with "keys list".'
  const others = names.length > MOST_NAMES_SHOWN ? `, and ${names.length - MOST_NAMES_SHOWN} more` : ''
  const lines = [
    `${counted(erased)} ${fate}, under ${names.slice(0, MOST_NAMES_SHOWN).join(', ')}${others}. Each stays taken.`,
    empty > 0 && `${counted(empty)} with nothing to erase.`,
    running > 0 && `${counted(running)} still running: run this again once that work has ended.`,
    resumable > 0 && `${counted(resumable)} half done, with steps' values or an input: run this again once finished.`,
    unreadable > 0 && `${counted(unreadable)} damaged, and left untouched.`,
  ]
  return lines
    .filter((line) => line !== false)
    .map(printable)
    .join('\n')
}
