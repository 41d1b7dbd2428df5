/** Faults in the handling of a key as a whole. */
import type { Mutation } from '../mutation.js'

export const mutations: Mutation[] = [
  {
    name: 'a re-run after a lapsed lease',
    file: 'model/effects.ts',
    right: 'if (last.transactional)',
    wrong: "if (last.transactional || reason.cause === 'lease-lapsed')",
  },
  {
    name: 'a purge of an open key',
    file: 'stores/memory/index.ts',
    right: 'row.open || row.expiresAt > now()',
    wrong: 'Math.min(row.expiresAt, row.writtenAt + 90 * 86_400_000) > now() || row.tenant < " "',
  },
  {
    name: 'release on 5xx',
    file: 'http/profiles.ts',
    right: "499: 'unknown',",
    wrong: "499: 'unknown', '5xx': 'not-executed',",
  },
  {
    name: 'no fencing',
    file: 'engine/storage/records.ts',
    right: 'via.swap(row, expected)',
    wrong: 'this.store.get(row).then((latest) => via.swap(row, latest.row?.revision ?? 0))',
  },
  {
    name: 'answering before the commit',
    file: 'engine/running/executor.ts',
    right: 'const saved = await this.journal.save(this.transitionFor(name, wanted), sealed?.saveChunks)',
    wrong: `const saving = this.journal.save(this.transitionFor(name, wanted), sealed?.saveChunks)
      const saved = this.terms.resumable ? await saving : undefined`,
    caughtAs: 'changed answer',
  },
  {
    name: 'no tenant in the key',
    file: 'http/request.ts',
    right: 'const name = String(given)',
    wrong: "const name = 'everyone'",
    caughtAs: 'leak',
  },
  {
    name: 'a verdict before the grace period',
    file: 'model/verdicts.ts',
    right: 'return verdict.askedAt < doubt.graceEndsAt',
    wrong: 'return false',
  },
  {
    name: 'a new operation id after a verdict',
    file: 'model/claims.ts',
    right: 'own?.operationId ?? ids.operationId',
    wrong: 'own && !previous?.pinned ? own.operationId : ids.operationId',
  },
  {
    name: 'a throw taken for its status',
    file: 'http/run/outcome.ts',
    right: "if (!isHandlers) return judged('unknown', 'throw')",
    wrong: '',
    caughtAs: 'false denial',
  },
  {
    name: "a route's repeat past the window",
    file: 'model/record.ts',
    right: 'effect.firstStartedAt ?? record.claimedAt',
    wrong: 'effect.firstStartedAt ?? record.expiresAt',
  },
  {
    name: 'no look under the former name',
    file: 'engine/claiming/aliases.ts',
    right: 'goesFirst(record, own) &&',
    wrong: 'false &&',
  },
  {
    name: 'a new naming with no fence',
    file: 'engine/claiming/namings.ts',
    right: 'seen.revision, { raisesFence })',
    wrong: 'seen.revision)',
  },
  {
    name: 'an old reading of the namings, on a store with no fence',
    file: 'engine/storage/fenced-cache.ts',
    right: 'if (fence === undefined) return this.readSoon()',
    wrong: 'fence ??= 0',
    caughtBy: ['test/engine/namings.test.ts', '-t', 'with no fence'],
  },
  {
    name: "no look at a rotated credential's key",
    file: 'gateway/tenants/markers.ts',
    right: "rivals.every(({ holder }) => areTwoCallers(claim, holder)) ? undefined : 'taken'",
    wrong: 'undefined',
  },
]
