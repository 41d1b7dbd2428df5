// Shows that the simulator's checks bite: each fault is put into a scratch copy of the source, and must be caught.
import { cpSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { Process, ROOT, scratchFolder } from '../harness/processes.js'

const MUTATIONS: readonly (readonly [name: string, file: string, right: string, wrong: string])[] = [
  [
    'a re-run after a lapsed lease',
    'core/model/transitions.ts',
    'record.attempt.transactional ? release',
    'true ? release',
  ],
  ['release on 5xx', 'http/profiles.ts', "499: 'unknown',", "499: 'unknown', '5xx': 'not-executed',"],
  [
    'no fencing',
    'core/storage/records.ts',
    'via.swap(row, seen.revision)',
    'this.store.get(row).then((now) => via.swap(row, now.row?.revision ?? 0))',
  ],
  [
    'answering before the commit',
    'core/engine/attempt.ts',
    'saved: await this.save(wanted)',
    'saved: void this.save(wanted)',
  ],
  ['no tenant in the key', 'http/tenant.ts', 'let tenant = String(given)', "let tenant = 'everyone'"],
  [
    'a verdict before the grace period',
    'core/model/transitions.ts',
    'ruling.askedAt < graceEndsAt(record, record.attempt)',
    'false',
  ],
  [
    'a new operation id after a verdict',
    'core/model/transitions.ts',
    'previous?.pinned ? previous.operationId',
    'false ? previous.operationId',
  ],
  ['a throw taken for its status', 'http/run.ts', 'this.isAccidental(response.status)', 'false'],
]

let missed = 0
for (const [name, file, right, wrong] of MUTATIONS) {
  const cwd = scratchFolder()
  for (const part of ['src', 'proof', 'harness', 'package.json'])
    cpSync(join(ROOT, part), join(cwd, part), { recursive: true })
  symlinkSync(join(ROOT, 'node_modules'), join(cwd, 'node_modules'))
  const source = readFileSync(join(cwd, 'src', file), 'utf8')
  if (!source.includes(right)) throw new Error(`src/${file} no longer has "${right}": bring the mutation up to date`)
  writeFileSync(join(cwd, 'src', file), source.replace(right, wrong))

  const simulation = new Process(process.execPath, ['--import', 'tsx', 'proof/simulate.ts'], { cwd })
  await simulation.exited
  const [, seed, fault] = /Seed (\d+) fails:\n +(.*)/.exec(simulation.output) ?? []
  if (!seed) missed++
  console.log(
    `${name.padEnd(36)} ${seed ? `caught by seed ${seed}: ${fault?.slice(0, 90)}` : `NOT CAUGHT\n${simulation.output}`}`,
  )
}
process.exit(missed === 0 ? 0 : 1)
