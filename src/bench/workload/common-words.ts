/** Each is one token of GPT-2's and of SmolLM2's, both at the start of a text and after a space. */
export const COMMON_WORDS = `
able about above act action active add after again age agent ago air all allow almost along also always among amount
and angle animal answer any apple area arm around art ask author auto away baby back bad bag ball band bank bar base
basic bat bean bear beat bed before begin being bell below belt bench best better big bill bird birth bit black block
blood blow blue board boat body bone book boot border born both bottom bound box boy brain brand bread break bridge
bright broad brown build burn bus but button buy call camera camp can cap car card care case cash cast cat catch cause
cell center chain chair change charge chart chat check chief child church circle city claim class clean clear click
client clock close cloud club coal coat code coin cold color column come common cook cool copy core corn cost could
count course court cover craft create crop cross cup custom cut cycle daily dark data date day dead deal deep degree
detail dig direct doctor dog door double down draft draw dream drive drop dry during dust duty each ear early earth
east easy eat edge effect either else empty end energy engine enough enter entry equal even event ever every eye face
fact fair faith fall family fan far farm fast father feed feel field figure file fill film final find fine finger fire
first fish fit five fix flag flat flight floor flow flower fly focus fold follow food foot for force forest form found
four frame free fresh friend from front fruit fuel full fun future game gap gas gate gear get girl give glass goal
gold good grade grain grand grass gray great green grid ground group grow guard guide hair half hall hand happy hard
hat have head health heart heat heavy height help here hero high hill hit hold hole home hook horse host hot hour
house how human ice image inch income index inner inside into iron issue item job join jump just keep key kid kind
king know label lake land lane large last late later launch law layer lead leader leaf learn leave left leg length
less let letter level life lift light like limit line link list little live load local lock log long look loop lost
lot love low made mail main major make man many map mark market mass master match matter mean media member memory
metal method middle might mile mind mine minute miss mix mode model modern money month moon more most mother motion
mount mouse mouth move movie much music must name nation native nature near neck need net never new news next night
nine node none normal north note now number object off offer office often oil old once one only open option orange
order other our out over own pack page pair panel paper parent park part party pass past path pay peace peak pen
people period person phone photo pick piece pin pipe place plain plan plane planet plant plate play player please plot
point policy pool poor port post pot pound power press pretty price prime print proof public pull pure push put quick
quiet quite race radio rail rain raise range rank rate reach read ready real reason record red region rent report rest
result return review rich ride right ring rise risk river road rock role roll room root round route row rule run safe
sale same sample sand save say scale scene school score screen sea search season seat second secret see seed self sell
send sense series set seven shape share sharp sheet shell shift ship shirt shop short should show side sight sign
simple since sing single site six size skill skin sky sleep slow small smart social soft solid some song soon sort
sound source south space speech speed spin spirit spot spread spring square staff stage stand star start state stay
step stick still stock stone stop store storm story stream street strong study style such sum sun sweet switch system
table tail take talk tank task tax team tell ten term test text than that the their theme then there these thing think
third this those three tie time tiny tip title today tone too tool top topic total touch tower town track trade train
travel tree trial trip true trust truth try tube turn two type under union unit until upon upper use usual value very
video view voice vote wait wake walk wall want warm wash watch water wave way weak wear web week weight well west what
wheel when where which while white who why wide wife wild will win wind window wine wing winter wire wise with within
woman wood word work worker world worth would write writer wrong yard year yellow yes yet you young your zero zone`
  .trim()
  .split(/\s/);
