/** `keys show`. */

import { type KeyDetail, type KeyJson, keyDetail, type ResponseJson, type StepJson } from '../console/present.js'
import type { Keys } from '../keys/keys.js'
import { type Flags, find } from './keys-flags.js'
import { errorLine, FACTS } from './keys-list.js'
import { printable, printableJson, table } from './terminal.js'

/** A process that has the code and a free lane resumes a key within a second. */
const OVERDUE_MS = 60_000

export async function show(keys: Keys, { tenant, json }: Flags, name = ''): Promise<void> {
  const found = await find(keys, name, tenant)
  const [key, other] = found
  if (!key)
    throw new Error(
      `There is no key ${name}${tenant ? ` for tenant ${tenant}` : ''}. It may have expired. To find a key by an id that a provider has, use "keys list --operation ID".`,
    )
  if (other)
    throw new Error(
      `Several tenants have this key. Add --tenant with one of: ${found.map((one) => one.tenant).join(', ')}`,
    )
  const detail = await keyDetail(keys, key)
  console.log(json ? printableJson(detail, 2) : keyText(detail, await keys.now()))
}

/** `now` is the store's time. */
export function keyText(key: KeyDetail, now = Date.now()): string {
  const { cancel, definition } = key
  const facts = [
    ...FACTS.map(([name, read]) => [name, read(key) ?? '']),
    ['resumedBy', (key.state === 'paused' && key.resumedBy) || ''],
    ['graceEndsAt', (key.state !== 'waiting' && key.state !== 'cancelled' && key.graceEndsAt) || ''],
    ['cancel', cancel ? `by ${cancel.by}, with ${cancel.undoes ? '' : 'no '}undo: ${cancel.reason}` : ''],
    ...key.sameOrder.map((other) => ['sameOrder', other]),
    ...key.batches.map((batch) => ['inBatch', batch]),
    ...Object.entries(key.labels).map(([name, value]) => [`label ${name}`, value]),
    ...key.history.map(({ at, type, attemptId: _attempt, ...details }) => [
      'history',
      `${at} ${type} ${JSON.stringify(details)}`,
    ]),
    ['value', (definition && valueText(key.value)) || ''],
    ['response', definition && !definition.isHandedOver && key.value ? '' : responseLine(key.response)],
  ]
  const advice = adviceOn(key) ?? whereToLook(key) ?? whyOverdue(key, now)
  const parts = [
    table(facts.filter(([, value]) => value)),
    stepsText(key.steps),
    ...key.earlierRuns.map(({ operationId, steps }) =>
      `An earlier run had the operation id ${operationId}.\n${stepsText(steps)}`.trimEnd(),
    ),
    key.signals.length > 0 && signalsTable(key),
    advice && printable(advice),
  ]
  return parts.filter(Boolean).join('\n\n')
}

function responseLine(response: ResponseJson): string {
  if (!response) return 'none stored'
  return 'error' in response
    ? response.error
    : `${response.status} ${response.text?.slice(0, 2000) ?? '(binary: --json has its bytes)'}`
}

function valueText(value: KeyDetail['value'] | undefined): string | undefined {
  return value ? ('error' in value ? `(hidden: ${value.error})` : value.text) : undefined
}

/** What few steps have follows the table, a line each. */
function stepsText(steps: readonly (StepJson & { readonly value?: KeyDetail['value'] })[]): string {
  if (steps.length === 0) return ''
  const rows = steps.map(({ name, kind, state, id, startedAt, value, error }) => [
    name,
    state,
    kind === 'step' || kind === 'undo' ? id : `(${kind === 'signal' ? 'wait' : kind})`,
    startedAt,
    valueText(value) ?? (error ? `(threw ${errorLine(error)})` : '-'),
  ])
  const notes = steps.flatMap((step) => notesOn(step).map((note) => printable(`${step.name}: ${note}`)))
  return [table([['STEP', 'STATE', 'ID', 'STARTED', 'VALUE'], ...rows]), ...notes].join('\n')
}

function notesOn({ kind, reference, formerIds, wakesAt, counts }: StepJson): string[] {
  const items = Object.entries(counts ?? {}).map(([state, count]) => `${count.toLocaleString('en')} ${state}`)
  return [
    reference && `reference ${reference}`,
    ...formerIds.map((id) => `former id ${id}`),
    wakesAt && `${kind === 'signal' ? 'times out' : 'ends'} at ${wakesAt}`,
    items.length > 0 && `items ${items.join(', ')}`,
  ].filter((note) => typeof note === 'string')
}

function signalsTable({ signals }: KeyDetail): string {
  const rows = signals.map(({ name, fate, at, value }) => [name, fate, at, valueText(value) ?? '-'])
  return table([['SIGNAL', 'FATE', 'CAME', 'VALUE'], ...rows])
}

/** For the keys on which the usual advice, to ask the provider about the operation id, would be wrong. */
function adviceOn({ verdictOn, cause, steps, stepInDoubt, observed, hadEffect }: KeyJson): string | undefined {
  const kind = steps.find(({ name }) => name === stepInDoubt)?.kind
  if (verdictOn === 'step' && hadEffect)
    return 'The step had its effect, but its value was not stored. An "executed" verdict gives it one.'
  if (kind === 'signal')
    return 'The store may have lost the signal of this wait. If the provider sent it, settle the wait as executed, with its value.'
  if (kind === 'undo')
    return 'Ask the provider about the id of the undo in doubt, not about that of the step that it undoes.'
  if (verdictOn === 'step') return "Ask the provider about the id of the step in doubt, not about the operation's."
  if (verdictOn === 'result')
    return 'It was executed, but its result was not stored. An "executed" verdict gives it one.'
  if (verdictOn === 'key' && observed)
    return 'It ran in observe mode, so the provider may never have got the operation id. Ask by its labels and its times.'
  if (cause === 'not-cancellable')
    return 'Its code cancelled it past a step that has no undo, so nothing was undone. Put it right by hand, then run "keys cancel --no-undo".'
  if (cause === 'keeps-failing') return 'Nothing is in doubt. Mend the error, then try again with --not-executed.'
  if (cause === 'steps-changed') return 'The code does not match these steps. Roll it back, and the key can resume.'
  if (verdictOn === 'key' && steps.length > 0)
    return "Ask the providers about the steps' ids, not about the operation's."
  return undefined
}

function whereToLook({ state, sameOrder }: KeyDetail): string | undefined {
  if (state !== 'released' || sameOrder.length === 0) return undefined
  return `This key paid nothing, but its order may have been paid under ${sameOrder.join(' or ')}. Look there.`
}

function whyOverdue({ resumesAt, definition }: KeyJson, now: number): string | undefined {
  if (!resumesAt || !definition || now - Date.parse(resumesAt) < OVERDUE_MS) return undefined
  return `It has been due since ${resumesAt}. Check that a running process defines "${definition.name}", version ${definition.version}.`
}
