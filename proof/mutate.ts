// Shows that the checks bite: each fault in proof/mutations is put into a scratch copy of the source, and must be caught.
// npm run mutate -- [TEXT] tries only those whose list or name has that text.
import { cpSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs'
import { availableParallelism } from 'node:os'
import { join } from 'node:path'
import { Process, ROOT, scratchFolder } from '../harness/processes.js'
import type { Mutation } from './mutation.js'

const COPIED = ['src', 'proof', 'harness', 'test', 'package.json', 'tsconfig.json', 'vitest.config.ts']
/** What is installed. Under CI no test starts unless it finds the programs in `.cache`. */
const LINKED = ['node_modules', '.cache']

interface Trial {
  readonly isCaught: boolean
  readonly detail: string
}

interface VitestReport {
  readonly testResults: readonly {
    readonly assertionResults: readonly { readonly fullName: string; readonly failureMessages: readonly string[] }[]
  }[]
}

const waiting = await mutationsWith(process.argv[2] ?? '')
if (waiting.length === 0) throw new Error(`No mutation has "${process.argv[2]}" in its name`)
// One that no longer applies should fail before the others have taken their time.
for (const mutation of waiting) mutatedSource(mutation)
await Promise.all(Array.from({ length: Math.min(availableParallelism(), 4) }, tryWaiting))

async function mutationsWith(text: string): Promise<Mutation[]> {
  const found: Mutation[] = []
  for (const list of readdirSync(join(ROOT, 'proof/mutations'))) {
    const { mutations }: { mutations: Mutation[] } = await import(`./mutations/${list}`)
    found.push(...mutations.filter(({ name }) => `${list} ${name}`.includes(text)))
  }
  return found
}

function mutatedSource({ name, file, right, wrong }: Mutation): string {
  const parts = readFileSync(join(ROOT, 'src', file), 'utf8').split(right)
  if (parts.length !== 2) {
    throw new Error(`Bring "${name}" up to date: src/${file} has "${right}" ${parts.length - 1} times, not once`)
  }
  return parts.join(wrong)
}

async function tryWaiting(): Promise<void> {
  const copy = scratchFolder()
  for (const part of COPIED) cpSync(join(ROOT, part), join(copy, part), { recursive: true })
  for (const part of LINKED) symlinkSync(join(ROOT, part), join(copy, part))

  for (let mutation = waiting.shift(); mutation; mutation = waiting.shift()) {
    const path = join('src', mutation.file)
    writeFileSync(join(copy, path), mutatedSource(mutation))
    const { isCaught, detail } = await trial(copy, mutation)
    cpSync(join(ROOT, path), join(copy, path))
    console.log(`${mutation.name.padEnd(56)} ${isCaught ? 'caught' : 'NOT CAUGHT'} ${detail}`)
    if (!isCaught) process.exitCode = 1
  }
}

/** Code that does not compile would fail any check, and so prove nothing about it. */
async function trial(copy: string, { file, caughtBy, caughtAs = 'two effects' }: Mutation): Promise<Trial> {
  const config = { extends: './tsconfig.json', include: [`src/${file}`] }
  writeFileSync(join(copy, 'tsconfig.mutated.json'), JSON.stringify(config))
  const compiler = await run(copy, ['node_modules/.bin/tsc', '-p', 'tsconfig.mutated.json'])
  if (compiler.code !== 0) return { isCaught: false, detail: `because it does not compile:\n${compiler.output}` }
  return caughtBy ? runTests(copy, caughtBy) : runSimulator(copy, caughtAs)
}

async function runSimulator(copy: string, kind: string): Promise<Trial> {
  const options = ['--jobs=1', '--seeds=6000', `--fault=${kind}:`]
  const { output } = await run(copy, ['--import', 'tsx', 'proof/simulate.ts', ...options])
  const [, seed] = /^Seed (\d+) fails:/m.exec(output) ?? []
  return seed
    ? { isCaught: true, detail: `by seed ${seed}, as ${kind}` }
    : { isCaught: false, detail: `as ${kind}:\n${output.slice(-2000)}` }
}

/** Only a failed assertion counts. A test that throws or times out may have failed for any reason. */
async function runTests(copy: string, args: readonly string[]): Promise<Trial> {
  const reportPath = join(copy, 'report.json')
  writeFileSync(reportPath, '{ "testResults": [] }')
  const options = ['--bail=1', '--maxWorkers=1', '--reporter=default', '--reporter=json', `--outputFile=${reportPath}`]
  const { output } = await run(copy, ['node_modules/.bin/vitest', 'run', ...args, ...options])
  const report: VitestReport = JSON.parse(readFileSync(reportPath, 'utf8'))
  const failed = report.testResults
    .flatMap(({ assertionResults }) => assertionResults)
    .find(({ failureMessages }) => failureMessages.some((message) => message.startsWith('AssertionError')))
  return failed
    ? { isCaught: true, detail: `by "${failed.fullName}"` }
    : { isCaught: false, detail: `by an assertion:\n${output.slice(-2000)}` }
}

async function run(cwd: string, args: readonly string[]): Promise<{ code: number | null; output: string }> {
  const child = new Process(process.execPath, args, { cwd })
  return { code: await child.exited, output: child.output }
}
