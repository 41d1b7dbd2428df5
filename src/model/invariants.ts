import { effectInDoubt, isMarkedTaken, isOpen, isUnsettled, isWait, type KeyRecord, openWait, WHOLE } from './record.js'

/** What holds of every record. A record that breaks one is neither written nor believed. */
const INVARIANTS: readonly (readonly [rule: string, holds: (record: KeyRecord) => boolean])[] = [
  ['every key but a completed one has an attempt', ({ state, attempt }) => state === 'completed' || !!attempt],
  ['an unknown key has a doubt', ({ state, doubt }) => state !== 'unknown' || !!doubt],
  [
    'only an unknown or running key has a doubt',
    ({ state, doubt }) => !doubt || state === 'unknown' || state === 'running',
  ],
  ['a running attempt has not ended', ({ state, attempt }) => state !== 'running' || !attempt?.ended],
  [
    'a released key holds nothing',
    ({ state, effectReported, payload }) => state !== 'released' || !(effectReported || payload),
  ],
  [
    'only an open key has effects or an input',
    (record) => isOpen(record) || (record.effects.length === 0 && !record.input),
  ],
  [
    'only a resumable key has steps or an input',
    ({ effects, input, attempt }) =>
      attempt?.terms.resumable || (!input && effects.every(({ name }) => name === WHOLE)),
  ],
  [
    'a paused key has something to resume',
    ({ state, effects, input }) => state !== 'paused' || effects.length > 0 || !!input,
  ],
  [
    'only the last effect is unsettled, and only an unsettled effect has starts',
    ({ effects }) =>
      effects.every((effect, at) =>
        isUnsettled(effect) ? at === effects.length - 1 && effect.starts.length > 0 : effect.starts.length === 0,
      ),
  ],
  [
    'an effect runs only under the running attempt',
    ({ state, effects, attempt }) =>
      effects.every(
        (effect) => effect.state !== 'running' || (state === 'running' && effect.starts.at(-1) === attempt?.id),
      ),
  ],
  ['an effect in doubt has its doubt', (record) => !!record.doubt || !effectInDoubt(record)],
  [
    'a finished step has its value',
    ({ effects }) => effects.every((one) => one.state !== 'done' || !!one.value || isWait(one)),
  ],
  ['a waiting key has come to a wait', (record) => record.state !== 'waiting' || !!openWait(record)],
  [
    'only the last effect waits',
    ({ effects }) => effects.every(({ state }, at) => state !== 'waiting' || at === effects.length - 1),
  ],
  ['a cancelled key has its cancel', ({ state, cancel }) => state !== 'cancelled' || !!cancel],
  [
    'only a key with a cancel has undos',
    ({ effects, cancel }) => !!cancel || effects.every(({ kind }) => kind !== 'undo'),
  ],
  [
    'a key with no fingerprint is completed, and can never have a result',
    (record) => !isMarkedTaken(record) || (record.state === 'completed' && !record.payload && !record.attempt),
  ],
  ['a key does not expire before its claim', ({ claimedAt, expiresAt }) => expiresAt >= claimedAt],
]

/** The first invariant that the record breaks, in words. */
export function brokenInvariant(record: KeyRecord): string | undefined {
  return INVARIANTS.find(([, holds]) => !holds(record))?.[0]
}
