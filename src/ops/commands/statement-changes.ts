/** What `reconcile --settle` does to each key that a statement has news of. */
import { basename } from 'node:path'
import { messageOf } from '../../engine/events.js'
import { type KeyId, nameOf } from '../../engine/storage/store.js'
import { contradict, hasProof, type Proof } from '../../model/statements.js'
import { type Action, type Result, resultOf, verdictAction } from '../console/actions.js'
import { type Spelling, typedResponse, typedValue } from '../console/settle.js'
import { changeKey, type KeyParts } from '../keys/changes.js'
import type { Keys, KeyVerdict, Signature } from '../keys/keys.js'
import type { PaidLine, Statement } from '../statement/statement.js'
import { type Entry, verdictEntry } from './keys-batch.js'
import { fileError } from './keys-file.js'
import { SPELLING } from './keys-flags.js'
import type { BodyTemplate } from './statement-body.js'

export interface Settling {
  readonly file: string
  readonly by: string
  readonly reason: string | undefined
  readonly status: number | undefined
  readonly body: BodyTemplate | undefined
}

const BODY = `--body '{"id":"{{COLUMN}}"}'`
const STATEMENT_SPELLING: Spelling = { ...SPELLING, value: BODY, response: `--status N ${BODY}` }

/** One entry for each key, since a plan refuses a key that has changed since it was shown. */
export function changesFor(keys: Keys, parts: KeyParts, statement: Statement, settling: Settling): Entry[] {
  const settlements = new Map<string, Entry>()
  const contradictions = new Map<string, { readonly id: KeyId; readonly place: string; readonly proofs: Proof[] }>()
  const problems: string[] = []
  for (const paid of statement.paidLines((result) => ['settles', 'paid-twice', 'contradicts'].includes(result))) {
    const { line, result, effect, alone, doubt } = paid
    if (!effect?.operationId) continue
    const { tenant, key, step, operationId } = effect
    const place = `${settling.file}, line ${line}`
    const reason = settling.reason ?? `Line ${line} of the statement ${basename(settling.file)}`
    const signature: Signature = { by: settling.by, reason }
    if (result === 'paid-twice' || result === 'contradicts') {
      const marks = contradictions.get(nameOf(effect)) ?? { id: { tenant, key }, place, proofs: [] }
      // Of the lines of one effect, any that we know of makes it known.
      const proof = { result, operationId, step, isKnown: alone === 'agrees', ...signature }
      marks.proofs[proof.isKnown ? 'unshift' : 'push'](proof)
      contradictions.set(nameOf(effect), marks)
      continue
    }
    try {
      const verdict = verdictFor(paid, settling)
      const ruling = { tenant, key, step, verdict, attemptId: doubt?.attemptId }
      const action = verdictAction(keys, ruling, { ...signature, force: false }, STATEMENT_SPELLING)
      settlements.set(nameOf(effect), { ...verdictEntry(action, ruling), place })
    } catch (error) {
      problems.push(`${place}: ${messageOf(error)}`)
    }
  }
  if (problems.length > 0) throw fileError(problems)

  for (const [name, { id, place, proofs }] of contradictions) {
    const marking = { action: contradictingAction(parts, id, proofs), place, effect: 'marked as contradicted' }
    const settlement = settlements.get(name)
    settlements.set(name, settlement ? both(settlement, marking) : marking)
  }
  return [...settlements.values()]
}

function verdictFor({ note, doubt }: PaidLine, { status, body }: Settling): KeyVerdict {
  const text = Buffer.from(body?.fill(note ? JSON.parse(note) : []) ?? '')
  if (!doubt?.needsResponse) {
    if (body?.isJson) return { outcome: 'executed', json: typedValue(text) }
    throw new RangeError(`It settles a step or a key of once, which needs its value as JSON: give ${BODY}`)
  }
  if (status === undefined || (!body && status !== 204)) {
    throw new RangeError(`It settles a route's key, whose retries need a response: give ${STATEMENT_SPELLING.response}`)
  }
  // A cell that looks like JSON must not turn a text into it.
  const headers = body && !body.isJson && text.length > 0 ? { 'content-type': 'text/plain; charset=utf-8' } : {}
  return { outcome: 'executed', response: typedResponse(status, headers, text) }
}

function contradictingAction({ records }: KeyParts, id: KeyId, proofs: readonly Proof[]): Action {
  async function apply(_found: unknown, dryRun: boolean): Promise<Result> {
    let isNew = false
    const change = await changeKey(records, await records.read(id), { dryRun }, (record, now) => {
      isNew = record !== undefined && !proofs.every((proof) => hasProof(record, proof))
      if (!record || !isNew) return undefined
      // A write to a running key would renew its lease.
      if (record.state === 'running') return 'running'
      return proofs.reduce((marked, proof) => contradict(marked, proof, now), record)
    })
    return change.done && !isNew ? { result: 'already' } : resultOf(change, STATEMENT_SPELLING)
  }
  return { ...id, apply }
}

/** The verdict comes first, since it would clear the hold that a contradiction puts on the key. */
function both(settlement: Entry, marking: Entry): Entry {
  const apply: Action['apply'] = async (found, dryRun) => {
    const settled = await settlement.action.apply(found, dryRun)
    if (settled.code === 'changed') return settled
    const marked = await marking.action.apply(found, dryRun)
    // A plan carries out only what it shows as done.
    if (dryRun && marked.result === 'done') return settled.result === 'refused' ? { ...settled, ...marked } : marked
    return settled.result === 'already' || marked.result === 'refused' ? marked : settled
  }
  return {
    ...settlement,
    action: { ...settlement.action, apply },
    effect: `${settlement.effect}, and ${marking.effect}`,
  }
}
